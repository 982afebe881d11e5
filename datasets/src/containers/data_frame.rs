//! Tables that were saved as one JSON object, in the orientations of pandas.

use std::borrow::Cow;

use crate::layouts::is_column_name;
use crate::value::{Value, is_one_of};

/// The usual keys of a list of whole records, which is no column.
pub const LIST_KEYS: &str = "data records rows examples items instances samples dataset train";

/// `None` if the object is not such a table.
pub fn rows<'v>(object: &Value<'v>) -> Option<Vec<Value<'v>>> {
    if let (Some(Value::List(names)), Some(Value::List(rows))) = (object.get("columns"), object.get("data"))
        && rows.iter().all(|row| matches!(row, Value::List(_)))
    {
        let names = names.iter().map(|name| Cow::Owned(name.scalar().unwrap_or_default().to_owned()));
        return Some(
            rows.iter().map(|row| Value::Object(names.clone().zip(row.items().to_vec()).collect())).collect(),
        );
    }
    let columns = object.entries();
    let (first_key, first) = columns.first()?;
    let transposed = |rows: usize| {
        let cell = |column: &Value<'v>, row: usize| {
            column.entries().get(row).map_or_else(|| column.items()[row].clone(), |(_, cell)| cell.clone())
        };
        (0..rows)
            .map(|row| {
                Value::Object(
                    columns.iter().map(|(name, column)| (name.clone(), cell(column, row))).collect(),
                )
            })
            .collect()
    };
    let all = |test: &dyn Fn(&Value<'v>) -> bool| columns.iter().all(|(_, column)| test(column));
    match first {
        Value::List(items) if items.first()?.scalar().is_some() && !is_one_of(first_key, LIST_KEYS) => {
            all(&|column| matches!(column, Value::List(other) if other.len() == items.len()))
                .then(|| transposed(items.len()))
        }
        Value::Object(cells) if cells.first()?.0.parse::<u64>().is_ok() => {
            let is_aligned = |column: &Value| {
                column.entries().iter().map(|(key, _)| key).eq(cells.iter().map(|(key, _)| key))
            };
            all(&|column| is_aligned(column)).then(|| transposed(cells.len()))
        }
        Value::Object(_) if !columns.iter().any(|(key, _)| is_column_name(key)) && columns.len() > 1 => {
            all(&|row| matches!(row, Value::Object(_)))
                .then(|| columns.iter().map(|(_, row)| row.clone()).collect())
        }
        _ => None,
    }
}
