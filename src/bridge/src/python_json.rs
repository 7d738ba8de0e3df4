//! Python's `json.loads`, and the `tojson` filter of transformers: `json.dumps`, to the byte, because models were
//! trained on its spacing.

use minijinja::value::{Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{Error, Value};

use crate::template::values::{BigInteger, MAX_DEPTH, bind, float, invalid};

/// `serde_json` reads only the strings and constants, since it would round an integer beyond 64 bits.
pub fn loads(mut json: &str) -> crate::Result<Value> {
    read_value(&mut json, 0)
}

fn read_value(rest: &mut &str, depth: usize) -> crate::Result<Value> {
    if depth > MAX_DEPTH {
        return Err("recursion limit exceeded".into());
    }
    if skip(rest, '[') {
        return Ok(read_items(rest, ']', |rest| read_value(rest, depth + 1))?.into());
    }
    if skip(rest, '{') {
        let members = read_items(rest, '}', |rest| {
            let key = read_value(rest, depth + 1)?;
            if skip(rest, ':') { Ok((key, read_value(rest, depth + 1)?)) } else { Err("expected `:`".into()) }
        })?;
        return Ok(Value::from_pairs(members));
    }
    let mut scalars = serde_json::Deserializer::from_str(rest).into_iter::<serde_json::Value>();
    let scalar = scalars.next().ok_or("expected a value")??;
    let (text, after) = rest.split_at(scalars.byte_offset());
    *rest = after;
    if !scalar.is_f64() || text.contains(['.', 'e', 'E']) {
        return Ok(Value::from(Serde(scalar)));
    }
    Ok(text.parse::<i128>().map_or_else(|_| Value::from_object(BigInteger(text.into())), Value::from))
}

fn read_items<T>(rest: &mut &str, end: char, read: impl Fn(&mut &str) -> crate::Result<T>) -> crate::Result<Vec<T>> {
    let mut items = Vec::new();
    while !skip(rest, end) {
        if !items.is_empty() && !skip(rest, ',') {
            return Err(format!("expected `,` or `{end}`").into());
        }
        items.push(read(rest)?);
    }
    Ok(items)
}

/// Skips any spaces, and then `mark` if it is next.
fn skip(rest: &mut &str, mark: char) -> bool {
    *rest = rest.trim_ascii_start();
    rest.strip_prefix(mark).map(|after| *rest = after).is_some()
}

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub fn tojson(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.as_str() {
        Some(text) => Some(text.into()),
        None if indent.is_none() => None,
        None => Some(" ".repeat(i64::try_from(indent)?.try_into().unwrap_or(0))),
    };
    let (item_separator, key_separator) = if separators.is_none() {
        (if indent.is_some() { "," } else { ", " }.into(), ": ".into())
    } else {
        (separators.get_item_by_index(0)?.to_string(), separators.get_item_by_index(1)?.to_string())
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.is_true(), sort_keys.is_true());
    Style { ensure_ascii, indent, item_separator, key_separator, sort_keys }.dump(value, 0)
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        Ok(match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("recursion limit exceeded")),
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            _ if value.is_integer() || value.downcast_object_ref::<BigInteger>().is_some() => value.to_string(),
            ValueKind::Number => float(f64::try_from(value.clone())?).replace("nan", "NaN").replace("inf", "Infinity"),
            ValueKind::String => self.string(value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| -> Result<String, Error> {
                    let name = key.as_str().map_or_else(|| self.dump(key, depth + 1), |name| Ok(name.into()))?;
                    Ok(self.string(name) + &self.key_separator + &self.dump(&value.get_item(key)?, depth + 1)?)
                };
                format!("{{{}}}", self.join(keys.iter().map(entry).collect::<Result<_, _>>()?, depth))
            }
            kind => return Err(invalid(format!("{kind} has no JSON form"))),
        })
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let line = |depth: usize| format!("\n{}", indent.repeat(depth));
                line(depth + 1) + &items.join(&(self.item_separator.clone() + &line(depth + 1))) + &line(depth)
            }
            _ => items.join(&self.item_separator),
        }
    }

    fn string(&self, text: String) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit| if unit < 0x7F { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escape).collect()
    }
}
