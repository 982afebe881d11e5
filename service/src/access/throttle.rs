//! Limits on guessing passwords. They are kept in the database, so that they hold over all API processes.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use sqlx::{PgExecutor, PgPool};
use tunery_protocol::content::Sha256;

use crate::{Error, RefusalKind, Result};

const WINDOW: Duration = Duration::from_secs(15 * 60);
/// Lower than `FOR_ACCOUNT`, so that one machine cannot lock a user out of all the others.
const FOR_ACCOUNT_FROM_ADDRESS: i32 = 10;
const FOR_ACCOUNT: i32 = 30;
const FROM_ADDRESS: i32 = 100;

/// Counted before the password is checked, so that many at once gain nothing.
pub(super) struct Guess {
    account: Sha256,
    address: String,
}

impl Guess {
    /// A guess that is refused counts for nothing.
    pub async fn count(db: &PgPool, email: &str, address: IpAddr) -> Result<Self> {
        sqlx::query(
            "DELETE FROM password_guesses WHERE (account, address) IN
                 (SELECT account, address FROM password_guesses WHERE reset_at <= now() FOR UPDATE SKIP LOCKED)",
        )
        .execute(db)
        .await?;
        let guess = Self { account: Sha256::of(email), address: site_of(address).to_string() };
        let mut tx = db.begin().await?;
        for (account, address, most) in guess.counters() {
            let (guesses, seconds): (i32, f64) = sqlx::query_as(
                "INSERT INTO password_guesses AS g VALUES ($1, $2, 1, now() + $3)
                 ON CONFLICT (account, address) DO UPDATE SET guesses = g.guesses + 1
                 RETURNING guesses, extract(epoch FROM reset_at - now())::float8",
            )
            .bind(account)
            .bind(address)
            .bind(WINDOW)
            .fetch_one(&mut *tx)
            .await?;
            if guesses > most {
                let wait = Duration::from_secs_f64(seconds.max(1.0));
                let minutes = wait.as_secs().div_ceil(60);
                let message = format!(
                    "Too many wrong passwords. Wait {minutes} min, or ask an instance admin for a link."
                );
                return Err(Error::refused(RefusalKind::Throttled(wait), "too_many_attempts", message));
            }
        }
        tx.commit().await?;
        Ok(guess)
    }

    /// The password was right, so the wrong ones for this account from here were slips. They no longer count against
    /// the address, which a whole lab may share. Those from elsewhere, or for other accounts, still do.
    pub async fn forgive(self, db: &PgPool) -> Result<()> {
        let (account, address) = (self.account.as_str(), self.address.as_str());
        let slips = sqlx::query_scalar(
            "DELETE FROM password_guesses WHERE account = $1 AND address = $2 RETURNING guesses",
        );
        let slips: Option<i32> = slips.bind(account).bind(address).fetch_optional(db).await?;
        for (account, address, forgiven) in [(account, "", 1), ("", address, slips.unwrap_or(0))] {
            sqlx::query(
                "UPDATE password_guesses SET guesses = greatest(guesses - $3, 0) WHERE account = $1 AND address = $2",
            )
            .bind(account)
            .bind(address)
            .bind(forgiven)
            .execute(db)
            .await?;
        }
        Ok(())
    }

    /// In the order in which all lock them.
    fn counters(&self) -> [(&str, &str, i32); 3] {
        let (account, address) = (self.account.as_str(), self.address.as_str());
        [
            (account, "", FOR_ACCOUNT),
            (account, address, FOR_ACCOUNT_FROM_ADDRESS),
            ("", address, FROM_ADDRESS),
        ]
    }
}

/// The guesses were at a password that is gone.
pub(super) async fn clear(db: impl PgExecutor<'_>, email: &str) -> Result<()> {
    sqlx::query(
        "DELETE FROM password_guesses WHERE (account, address) IN
             (SELECT account, address FROM password_guesses WHERE account = $1 ORDER BY address FOR UPDATE)",
    )
    .bind(Sha256::of(email))
    .execute(db)
    .await?;
    Ok(())
}

/// With IPv6, one machine has a whole /64.
fn site_of(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, if address.is_ipv4() { 32 } else { 64 }).trunc()
}
