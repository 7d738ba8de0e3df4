//! Prints exports.h, the C++ declarations of what the bridge exports. It runs in the bridge's folder.

use cbindgen::{Builder, Config};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = Config::from_file("declare/cbindgen.toml")?;
    Builder::new().with_config(config).with_src("src/lib.rs").generate()?.write(std::io::stdout());
    Ok(())
}
