//! Look-ups by key that share a query when several wait at once, since starting one costs more than a row does.
//!
//! Nothing is remembered, and nothing waits for company: each answer is from a query begun after it was asked for.

use std::sync::{Arc, Mutex};

use sqlx::{FromRow, PgPool, postgres::PgRow};
use tokio::sync::oneshot;

const QUERIES_AT_ONCE: usize = 2;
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
        db: &PgPool,
        keys: &[Self::Key],
    ) -> impl Future<Output = sqlx::Result<Vec<Placed<Self>>>> + Send;
}

pub async fn alone<T: Lookup>(db: &PgPool, key: T::Key) -> sqlx::Result<Option<T>> {
    Ok(T::find_all(db, &[key]).await?.pop().map(|placed| placed.row))
}

type Reply<T> = oneshot::Sender<sqlx::Result<Option<T>>>;

struct Line<T: Lookup> {
    waiting: Vec<(T::Key, Reply<T>)>,
    queries: usize,
}

pub struct Lookups<T: Lookup>(Arc<Mutex<Line<T>>>);

impl<T: Lookup> Default for Lookups<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Line { waiting: Vec::new(), queries: 0 })))
    }
}

impl<T: Lookup> Lookups<T> {
    pub async fn find(&self, db: &PgPool, key: T::Key) -> sqlx::Result<Option<T>> {
        let (reply, answer) = oneshot::channel();
        {
            let mut line = self.0.lock().unwrap();
            line.waiting.push((key.clone(), reply));
            if line.queries < QUERIES_AT_ONCE {
                line.queries += 1;
                // A task of its own, so that a caller that hangs up or stalls holds up no other.
                tokio::spawn(Self(self.0.clone()).answer(db.clone()));
            }
        }
        match answer.await {
            Ok(answer) => answer,
            // The shared query failed, perhaps for another caller's key.
            Err(_) => Box::pin(alone(db, key)).await,
        }
    }

    /// If it is empty, the caller's turn is over.
    fn next(&self) -> (Vec<T::Key>, Vec<Reply<T>>) {
        let mut line = self.0.lock().unwrap();
        let count = line.waiting.len().min(KEYS_A_QUERY);
        line.queries -= usize::from(count == 0);
        line.waiting.drain(..count).unzip()
    }

    async fn answer(self, db: PgPool) {
        while let (keys, mut replies) = self.next()
            && !keys.is_empty()
        {
            match T::find_all(&db, &keys).await {
                Ok(found) => {
                    let mut rows: Vec<_> = keys.iter().map(|_| None).collect();
                    found.into_iter().for_each(|Placed { place, row }| rows[place as usize - 1] = Some(row));
                    replies.into_iter().zip(rows).for_each(|(reply, row)| _ = reply.send(Ok(row)));
                }
                Err(error) if keys.len() == 1 => _ = replies.remove(0).send(Err(error)),
                Err(_) => {}
            }
        }
    }
}
