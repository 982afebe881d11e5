//! Tables that were saved as one JSON object, in the orientations of pandas.

use crate::layouts::is_column_name;
use crate::value::{Value, is_one_of};

/// The usual keys of a list of whole records, which is no column.
pub const LIST_KEYS: &str = "data records rows examples items instances samples dataset train";

pub type Rows<'v> = Box<dyn Iterator<Item = Value<'v>> + 'v>;

/// `None` if the object is not such a table.
pub fn rows<'v>(object: &'v Value<'v>) -> Option<Rows<'v>> {
    if let (Some(Value::List(names)), Some(Value::List(rows))) = (object.get("columns"), object.get("data"))
        && rows.iter().all(|row| matches!(row, Value::List(_)))
    {
        let names = names.iter().map(|name| name.scalar().unwrap_or_default().into());
        return Some(Box::new(
            rows.iter().map(move |row| Value::Object(names.clone().zip(row.items().to_vec()).collect())),
        ));
    }
    let columns = object.entries();
    let (first_key, first) = columns.first()?;
    let all = |test: &dyn Fn(&Value<'v>) -> bool| columns.iter().all(|(_, column)| test(column));
    match first {
        Value::List(items) if items.first()?.scalar().is_some() && !is_one_of(first_key, LIST_KEYS) => {
            let is_as_long =
                |column: &Value| matches!(column, Value::List(other) if other.len() == items.len());
            all(&is_as_long).then(|| transposed(object, items.len()))
        }
        Value::Object(cells) if cells.first()?.0.parse::<u64>().is_ok() => {
            let index = || cells.iter().map(|(key, _)| key);
            all(&|column| column.entries().iter().map(|(key, _)| key).eq(index()))
                .then(|| transposed(object, cells.len()))
        }
        Value::Object(_) if !columns.iter().any(|(key, _)| is_column_name(key)) && columns.len() > 1 => {
            let rows = Box::new(columns.iter().map(|(_, row)| row.clone()));
            all(&|row| matches!(row, Value::Object(_))).then_some(rows)
        }
        _ => None,
    }
}

fn transposed<'v>(columns: &'v Value<'v>, rows: usize) -> Rows<'v> {
    Box::new((0..rows).map(move |row| {
        let cell = |column: &'v Value<'v>| {
            column.entries().get(row).map_or_else(|| &column.items()[row], |(_, cell)| cell)
        };
        Value::Object(
            columns
                .entries()
                .iter()
                .map(|(name, column)| (name.as_ref().into(), cell(column).clone()))
                .collect(),
        )
    }))
}
