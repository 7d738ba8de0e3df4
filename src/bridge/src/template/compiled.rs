//! One template, compiled through the crate's inner interface, since its outer one cannot add a tag or change `~`.

use std::sync::Arc;

use minijinja::machinery::{self, CompiledTemplate, Instruction, TemplateConfig, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, Value};

use super::strings::CONCATENATE;

/// Tells the crate to look a filter up each time.
const UNCACHED: u8 = u8::MAX;

pub struct Compiled {
    // It borrows from the source, and so is declared, and dropped, first.
    template: CompiledTemplate<'static>,
    _source: String,
}

impl Compiled {
    pub fn new(source: &str) -> Result<Self, Error> {
        let syntax_config = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        // Jinja reads every kind of line end as "\n".
        let source = without_generation_blocks(&source.replace("\r\n", "\n").replace('\r', "\n"), &syntax_config)?;
        // The bytes are on the heap, where they stay unchanged for as long as `template` lives.
        let borrowed: &'static str = unsafe { &*std::ptr::from_ref(source.as_str()) };
        let config = TemplateConfig { syntax_config, default_auto_escape: Arc::new(|_| AutoEscape::None) };
        let mut template = CompiledTemplate::new("template", borrowed, &config)?;

        let mut index = 0;
        while let Some(instruction) = template.instructions.get_mut(index) {
            if matches!(instruction, Instruction::StringConcat) {
                *instruction = Instruction::ApplyFilter(CONCATENATE, Some(2), UNCACHED);
            }
            index += 1;
        }
        Ok(Self { template, _source: source })
    }

    pub fn render(&self, environment: &Environment, variables: Value) -> Result<String, Error> {
        let CompiledTemplate { instructions, blocks, .. } = &self.template;
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(environment, instructions, variables, blocks, &mut output, AutoEscape::None)?;
        Ok(text)
    }
}

/// Fine-tuned models mark the assistant's text for training with a block of transformers' own. Like `with`, it renders
/// its body in a scope of its own.
fn without_generation_blocks(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let mut result = String::new();
    let mut copied = 0;
    let mut opens_block = false;
    for found in machinery::tokenize(source, false, syntax.clone()) {
        let (token, span) = found?;
        if let (true, Token::Ident(tag @ ("generation" | "endgeneration"))) = (opens_block, &token) {
            result += &source[copied..span.start_offset as usize];
            result += &tag.replace("generation", "with");
            copied = span.end_offset as usize;
        }
        opens_block = matches!(token, Token::BlockStart);
    }
    Ok(result + &source[copied..])
}
