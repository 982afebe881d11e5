//! Look-ups by key that share a query when several wait at once, since starting one costs more than a row does.
//!
//! Nothing is remembered, and nothing waits for company: each answer is from a query begun after it was asked for.

use std::sync::{Arc, Mutex};

use sqlx::{FromRow, PgConnection, PgPool, Postgres, pool::PoolConnection, postgres::PgRow};
use tokio::sync::oneshot;

const KEYS_A_QUERY: usize = 100;

/// A row, and the place of its key among those asked for, from 1.
#[derive(FromRow)]
pub struct Placed<T: for<'r> FromRow<'r, PgRow>> {
    place: i64,
    #[sqlx(flatten)]
    row: T,
}

pub trait Lookup: for<'r> FromRow<'r, PgRow> + Send + Sized + 'static {
    type Key: Clone + Send + Sync;

    fn find_all(
        db: &mut PgConnection,
        keys: &[Self::Key],
    ) -> impl Future<Output = sqlx::Result<Vec<Placed<Self>>>> + Send;
}

pub async fn alone<T: Lookup>(db: &mut PgConnection, key: T::Key) -> sqlx::Result<Vec<T>> {
    Ok(T::find_all(db, &[key]).await?.into_iter().map(|placed| placed.row).collect())
}

type Reply<T> = oneshot::Sender<sqlx::Result<Vec<T>>>;

struct Line<T: Lookup> {
    waiting: Vec<(T::Key, Reply<T>)>,
    is_served: bool,
}

pub struct Lookups<T: Lookup>(Arc<Mutex<Line<T>>>);

impl<T: Lookup> Default for Lookups<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Line { waiting: Vec::new(), is_served: false })))
    }
}

impl<T: Lookup> Lookups<T> {
    pub async fn find(&self, db: &PgPool, key: T::Key) -> sqlx::Result<Option<T>> {
        Ok(self.find_rows(db, key).await?.pop())
    }

    /// In the order in which the query gave them.
    pub async fn find_rows(&self, db: &PgPool, key: T::Key) -> sqlx::Result<Vec<T>> {
        let (reply, answer) = oneshot::channel();
        {
            let mut line = self.0.lock().unwrap();
            line.waiting.push((key.clone(), reply));
            if !std::mem::replace(&mut line.is_served, true) {
                // A task of its own, so that a caller that hangs up or stalls holds up no other.
                tokio::spawn(Self(self.0.clone()).answer(db.clone()));
            }
        }
        match answer.await {
            Ok(answer) => answer,
            // The shared query failed, perhaps for another caller's key.
            Err(_) => Box::pin(async { alone(&mut *db.acquire().await?, key).await }).await,
        }
    }

    /// If it is empty, the caller's turn is over.
    fn next(&self) -> (Vec<T::Key>, Vec<Reply<T>>) {
        let mut line = self.0.lock().unwrap();
        let count = line.waiting.len().min(KEYS_A_QUERY);
        line.is_served = count > 0;
        line.waiting.drain(..count).unzip()
    }

    async fn answer(self, db: PgPool) {
        // Kept while keys keep coming, since giving it back costs a round trip.
        let mut connection = None;
        while let (keys, mut replies) = self.next()
            && !keys.is_empty()
        {
            match ask(&db, &mut connection, &keys).await {
                Ok(found) => {
                    let mut rows: Vec<_> = keys.iter().map(|_| Vec::new()).collect();
                    found.into_iter().for_each(|Placed { place, row }| rows[place as usize - 1].push(row));
                    replies.into_iter().zip(rows).for_each(|(reply, rows)| _ = reply.send(Ok(rows)));
                }
                Err(error) if keys.len() == 1 => _ = replies.remove(0).send(Err(error)),
                Err(_) => {}
            }
        }
    }
}

/// A connection that fails is not kept.
async fn ask<T: Lookup>(
    db: &PgPool,
    kept: &mut Option<PoolConnection<Postgres>>,
    keys: &[T::Key],
) -> sqlx::Result<Vec<Placed<T>>> {
    let mut connection = match kept.take() {
        Some(connection) => connection,
        None => db.acquire().await?,
    };
    let found = T::find_all(&mut connection, keys).await?;
    *kept = Some(connection);
    Ok(found)
}
