//! The `minijinja` crate, set up as transformers sets up Jinja.

mod compiled;
mod strings;
pub mod values;

use std::collections::HashMap;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use crate::{Reply, View, python_json};
use compiled::Compiled;
use values::{BigInteger, invalid};

pub struct TemplatesHandle {
    environment: Environment<'static>,
    by_name: HashMap<String, Compiled>,
}

/// Takes JSON objects: templates by name, and the values of variables that a render leaves out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_templates_open(
    sources_json: View<u8>,
    defaults_json: View<u8>,
    opened: *mut *mut TemplatesHandle,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let mut environment = environment();
        let defaults = python_json::loads(defaults_json.text()?)?;
        for name in defaults.try_iter()? {
            environment.add_global(name.to_string(), defaults.get_item(&name)?);
        }
        let mut by_name = HashMap::new();
        for (name, source) in serde_json::from_slice::<HashMap<String, String>>(sources_json.items())? {
            by_name.insert(name, Compiled::new(&source)?);
        }
        unsafe { *opened = Box::into_raw(Box::new(TemplatesHandle { environment, by_name })) };
        Ok("")
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn moebius_templates_close(templates: *mut TemplatesHandle) {
    drop(unsafe { Box::from_raw(templates) });
}

/// Renders "tool_use" if there is one and the variables have tools, else "default".
#[unsafe(no_mangle)]
pub extern "C" fn moebius_templates_render(
    templates: &TemplatesHandle,
    variables_json: View<u8>,
    reply: Reply,
) -> bool {
    reply.with(|| {
        let variables = python_json::loads(variables_json.text()?)?;
        let tools = variables.get_attr("tools")?;
        let template = match templates.by_name.get("tool_use") {
            Some(template) if !tools.is_none() && !tools.is_undefined() => template,
            _ => templates.by_name.get("default").ok_or("the model has none for conversations without tools")?,
        };
        Ok(template.render(&templates.environment, variables)?)
    })
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_formatter(|output, _, value| Ok(output.write_str(&values::to_str(value)?)?));
    strings::add_to(&mut environment);
    environment.add_filter("tojson", python_json::tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);

    let is_big = |value: &Value| value.downcast_object_ref::<BigInteger>().is_some();
    environment.add_test("integer", move |value: &Value| value.is_integer() || is_big(value));
    environment.add_test("number", move |value: &Value| minijinja::tests::is_number(value) || is_big(value));
    // The crate iterates over none, and Python does not.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // To Jinja that is anything with a length and items: strings and dictionaries too.
    environment.add_test("sequence", |value: &Value| value.kind() == ValueKind::Undefined || value.len().is_some());
    environment
}

fn raise_exception(message: Value) -> Result<Value, Error> {
    Err(invalid(values::to_str(&message)?))
}

fn strftime_now(format: String) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
}
