//! How many streams are open, for each key and in all.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use crate::{Error, RefusalKind, Result, Service, access::Caller};

const SUGGESTED_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Streams(Mutex<Open>);

#[derive(Default)]
struct Open {
    by_key: HashMap<String, u32>,
    in_all: u32,
}

/// Counts as an open stream until it is dropped.
pub(crate) struct Slot {
    service: Service,
    key_id: String,
}

impl Service {
    pub(crate) fn open_stream(&self, caller: &Caller) -> Result<Slot> {
        let (bounds, mut open) = (&self.settings.bounds, self.meters.streams.0.lock().unwrap());
        let refuse = |message| {
            Err(Error::refused(RefusalKind::Throttled(SUGGESTED_WAIT), "too_many_streams", message))
        };
        if open.by_key.get(&caller.key_id).unwrap_or(&0) >= &bounds.streams_per_key {
            return refuse(format!(
                "This key may have {} streams open. Close one, or poll the job.",
                bounds.streams_per_key
            ));
        }
        if open.in_all >= bounds.streams {
            return refuse(
                "The service has all the streams open that it may. Try again, or poll the job.".into(),
            );
        }
        open.in_all += 1;
        *open.by_key.entry(caller.key_id.clone()).or_default() += 1;
        Ok(Slot { service: self.clone(), key_id: caller.key_id.clone() })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut open = self.service.meters.streams.0.lock().unwrap();
        open.in_all -= 1;
        if let Some(others @ 1..) = open.by_key.remove(&self.key_id).map(|count| count - 1) {
            open.by_key.insert(std::mem::take(&mut self.key_id), others);
        }
    }
}
