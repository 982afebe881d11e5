//! When a delivery that failed is tried again.

use std::time::Duration;

use chrono::{DateTime, Utc};

const RETRIES: i32 = 12;
const LONGEST_WAIT: Duration = Duration::from_hours(12);
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);
const JITTER: f64 = 0.2;

/// The wait after a failure that follows so many others, or `None` once it is time to give up.
pub fn wait(earlier_failures: i32, first: Duration) -> Option<Duration> {
    (earlier_failures < RETRIES).then(|| {
        let planned = (first * 4u32.pow(earlier_failures as u32)).min(LONGEST_WAIT);
        // The database takes no fraction of a microsecond.
        Duration::from_millis(
            planned.mul_f64(rand::random_range(1.0 - JITTER..=1.0 + JITTER)).as_millis() as u64
        )
    })
}

/// The header holds either seconds or a date.
pub fn retry_after(header: &str, now: DateTime<Utc>) -> Option<Duration> {
    let seconds = match header.trim().parse() {
        Ok(seconds) => seconds,
        Err(_) => {
            (DateTime::parse_from_rfc2822(header).ok()?.timestamp() - now.timestamp()).try_into().ok()?
        }
    };
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_differ_and_span_more_than_a_day_from_any_first_wait() {
        for first in [1, 5, 600].map(Duration::from_secs) {
            let span = || (0..).map_while(|failures| wait(failures, first)).sum::<Duration>();
            assert!((Duration::from_hours(36)..Duration::from_hours(7 * 24)).contains(&span()));
            assert_ne!(span(), span());
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_bounded() {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        let seconds = |header| retry_after(header, now).map(|wait| wait.as_secs());
        assert_eq!([seconds("7"), seconds("Tue, 01 Jan 2030 00:02:00 GMT")], [Some(7), Some(120)]);
        assert_eq!(
            [seconds("18446744073709551615"), seconds("Wed, 01 Jan 2031 00:00:00 GMT")],
            [Some(3600); 2]
        );
        assert_eq!([seconds("-1"), seconds("soon"), seconds("Mon, 31 Dec 2029 00:00:00 GMT")], [None; 3]);
    }
}
