//! The filters and methods of strings, where the crate's differ from those of Jinja and Python.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::pycompat;

use super::values::{bind, invalid, to_str};

/// The filter that takes the place of `~`. No template can spell its name.
pub const CONCATENATE: &str = "~";

static CRATES_OWN: LazyLock<Environment> = LazyLock::new(Environment::new);

type Arguments = Rest<ValueOrKwargs>;

pub fn add_to(environment: &mut Environment) {
    // These are right once their operands are strings.
    for name in ["capitalize", "e", "escape", "lower", "replace", "safe", "string", "title", "upper"] {
        environment.add_filter(name, move |arguments: Arguments| {
            let mut arguments = arguments.into_values();
            for operand in arguments.iter_mut().take(3).filter(|operand| !operand.is_kwargs()) {
                *operand = as_string(operand)?;
            }
            CRATES_OWN.empty_state().apply_filter(name, &arguments)
        });
    }
    environment.add_filter(CONCATENATE, |left: &Value, right: &Value| -> Result<String, Error> {
        Ok([to_str(left)?, to_str(right)?].concat())
    });
    environment.add_filter("trim", |value: &Value, arguments: Arguments| {
        strip(&to_str(value)?, "strip", &arguments.into_values())
    });
    environment.add_filter("format", format);
    environment.add_filter("indent", indent);
    environment.add_filter("join", join);
    environment.set_unknown_method_callback(call_method);
}

fn as_string(value: &Value) -> Result<Value, Error> {
    Ok(if value.kind() == ValueKind::String { value.clone() } else { to_str(value)?.as_ref().into() })
}

fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "strip" | "lstrip" | "rstrip") => strip(text, method, arguments),
        (Some(text), "split") => split(text, arguments),
        (Some(text), "splitlines") => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            Ok(lines(text, keep_ends.is_true()).into_iter().collect())
        }
        (Some(text), "title") if arguments.is_empty() => title(text),
        (Some(text), "format") => {
            let has_specifications = text
                .split('{')
                .skip(1)
                .any(|rest| rest.split('}').take(1).any(|field| field.contains([':', '.', '['])));
            pycompat::unknown_method_callback(state, value, method, &for_fields(arguments, has_specifications)?)
        }
        _ => pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// Unlike Unicode, Python counts the four separators of ASCII as spaces.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1C'..='\x1F').contains(&character)
}

fn strip(mut text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [characters] = bind(arguments, ["chars"])?;
    let goes = |character| characters.as_str().map_or_else(|| is_space(character), |set| set.contains(character));
    if method != "rstrip" {
        text = text.trim_start_matches(goes);
    }
    if method != "lstrip" {
        text = text.trim_end_matches(goes);
    }
    Ok(text.into())
}

fn split(text: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, most_cuts] = bind(arguments, ["sep", "maxsplit"])?;
    let most_cuts = most_cuts.as_usize().unwrap_or(usize::MAX);
    match separator.as_str() {
        Some("") => Err(invalid("empty separator")),
        Some(separator) => Ok(text.splitn(most_cuts.saturating_add(1), separator).collect()),
        None => {
            let mut words = Vec::new();
            let mut rest = text.trim_start_matches(is_space);
            while !rest.is_empty() {
                let end = rest.find(is_space).filter(|_| words.len() < most_cuts).unwrap_or(rest.len());
                words.push(&rest[..end]);
                rest = rest[end..].trim_start_matches(is_space);
            }
            Ok(words.into_iter().collect())
        }
    }
}

fn lines(mut text: &str, keep_ends: bool) -> Vec<&str> {
    let ends_line = |character| matches!(character, '\n'..='\r' | '\x1C'..='\x1E' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (end, ending) = text.match_indices(ends_line).next().unwrap_or((text.len(), ""));
        let next = end + if text[end..].starts_with("\r\n") { 2 } else { ending.len() };
        lines.push(&text[..if keep_ends { next } else { end }]);
        text = &text[next..];
    }
    lines
}

/// For the method a word is a run of letters that have cases, so "get_time" becomes "Get_Time". The filter differs.
fn title(text: &str) -> Result<Value, Error> {
    let mut state = CRATES_OWN.empty_state();
    let mut result = String::new();
    for word in text.split_inclusive(|character: char| !character.is_lowercase() && !character.is_uppercase()) {
        result += &to_str(&state.apply_filter("capitalize", &[word.into()])?)?;
    }
    Ok(result.into())
}

/// A format's arguments, as strings if it only prints them. One that asks for more, such as `%.2f`, needs the values.
fn for_fields(arguments: &[Value], has_specifications: bool) -> Result<Vec<Value>, Error> {
    let convert = |value: &Value| match Kwargs::try_from(value.clone()) {
        _ if has_specifications => Ok(value.clone()),
        Ok(by_name) if value.is_kwargs() => {
            let converted = by_name.args().map(|name| Ok((name, as_string(&by_name.peek(name)?)?)));
            Ok(converted.collect::<Result<Kwargs, Error>>()?.into())
        }
        _ => as_string(value),
    };
    arguments.iter().map(convert).collect()
}

fn format(arguments: Arguments) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let text = arguments.first().and_then(Value::as_str).unwrap_or_default();
    let has_specifications = text.replace("%%", "").replace("%s", "").contains('%');
    CRATES_OWN.empty_state().apply_filter("format", &for_fields(&arguments, has_specifications)?)
}

fn indent(text: String, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let margin = width.as_str().map_or_else(|| " ".repeat(width.as_usize().unwrap_or(4)), String::from);
    let text = text + "\n";
    let indented = lines(&text, false).into_iter().enumerate().map(|(index, line)| {
        let indents = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        [if indents { margin.as_str() } else { "" }, line].concat()
    });
    Ok(indented.collect::<Vec<_>>().join("\n"))
}

fn join(state: &mut State, mut items: Value, arguments: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
    if !attribute.is_none() {
        items = state.apply_filter("map", &[items, Kwargs::from_iter([("attribute", attribute)]).into()])?;
    }
    let texts = items.try_iter()?.checked().map(|item| Ok(to_str(&item?)?.into_owned()));
    Ok(texts.collect::<Result<Vec<_>, Error>>()?.join(separator.as_str().unwrap_or_default()))
}
