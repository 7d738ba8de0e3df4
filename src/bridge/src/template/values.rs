//! Python's `str` and `repr`, to the byte, because models were trained on what they print.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};

/// Deeper than any request. It ends the recursion over a namespace that a template has put inside itself.
pub const MAX_DEPTH: usize = 128;

/// The digits of an integer beyond the crate's 128 bits.
#[derive(Debug)]
pub struct BigInteger(pub String);

impl Object for BigInteger {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// The arguments of a Python function whose parameters are `names`, each None unless given by place or by name.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (by_place, by_name): (&[Value], Kwargs) = from_args(arguments)?;
    if by_place.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = names.map(|_| Value::from(()));
    for (place, name) in names.into_iter().enumerate() {
        if let Some(value) = by_place.get(place) {
            bound[place] = value.clone();
        } else if by_name.has(name) {
            bound[place] = by_name.get(name)?;
        }
    }
    by_name.assert_all_used()?;
    Ok(bound)
}

pub fn to_str(value: &Value) -> Result<Cow<'_, str>, Error> {
    Ok(match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => "".into(),
        None => repr(value, 0)?.into(),
    })
}

fn repr(value: &Value, depth: usize) -> Result<String, Error> {
    if depth > MAX_DEPTH {
        return Err(invalid("recursion limit exceeded"));
    }
    let list = |write: &dyn Fn(Value) -> Result<String, Error>| -> Result<String, Error> {
        Ok(value.try_iter()?.checked().map(|item| write(item?)).collect::<Result<Vec<_>, _>>()?.join(", "))
    };
    let item = |item: Value| repr(&item, depth + 1);
    Ok(match value.kind() {
        ValueKind::Undefined => "Undefined".into(),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Seq if value.is_tuple() => {
            format!("({}{})", list(&item)?, if value.len() == Some(1) { "," } else { "" })
        }
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", list(&item)?),
        ValueKind::Map => {
            format!("{{{}}}", list(&|key| Ok(item(key.clone())? + ": " + &item(value.get_item(&key)?)?))?)
        }
        _ => value.to_string(),
    })
}

/// Rust and Python turn to exponents at the same sizes, but Python gives them a sign and two digits. And of two
/// shortest forms that are equally near, Rust takes the higher and Python the even one, as Rust does when it rounds.
pub fn float(number: f64) -> String {
    let shortest = format!("{number:?}").to_lowercase();
    let decimals = shortest.split_once('.').map_or(0, |(_, rest)| rest.find('e').unwrap_or(rest.len()));
    let rounded = if shortest.contains('e') { format!("{number:.decimals$e}") } else { format!("{number:.decimals$}") };
    let text = if rounded.parse() == Ok(number) { rounded } else { shortest };
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut result = String::from(quote);
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('\\' | '\n' | '\r' | '\t', _) => result.extend(character.escape_default()),
            _ if character == quote => result.extend(['\\', quote]),
            _ if is_printable(character) => result.push(character),
            (_, code @ ..=0xFF) => result += &format!("\\x{code:02x}"),
            (_, code @ ..=0xFFFF) => result += &format!("\\u{code:04x}"),
            (_, code) => result += &format!("\\U{code:08x}"),
        }
    }
    result.push(quote);
    result
}

/// Rust escapes the same categories of Unicode as Python, and combining marks too, but only at the start of a text.
fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    format!("a{character}").escape_debug().nth(1) == Some(character)
}
