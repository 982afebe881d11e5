//! Calling models: where a request goes, how many replicas there are, and what they did.

pub mod deployments;
mod memo;
pub mod routing;
pub(crate) mod scaling;
pub mod served;
pub mod traffic;

use std::sync::Arc;

use tunery_protocol::{content::Sha256, model::Modality, secret::Secret};

use self::{memo::Memo, routing::Route, traffic::Traffic};
use crate::{
    Result, Service, Transaction,
    access::Caller,
    changes::{self, Topic},
};

/// What spares a request for a warm model every query.
#[derive(Default)]
pub(crate) struct Serving {
    callers: Memo<(Sha256, Option<String>), Caller>,
    routes: Memo<(String, String, Modality), Arc<Route>>,
    traffic: Traffic,
}

impl Service {
    /// `authenticate`, from memory.
    pub async fn recognise(&self, token: &Secret, project: Option<&str>) -> Result<Caller> {
        let (asked, epoch) = ((Sha256::of(token.expose()), project.map(str::to_owned)), changes::epoch());
        if let Some(caller) = self.serving.callers.get(&asked, epoch) {
            return Ok(caller);
        }
        let caller = Box::pin(self.authenticate(token, project)).await?;
        self.serving.callers.put(asked, epoch, caller.clone());
        Ok(caller)
    }

    /// Commits a change to where requests go.
    pub(crate) async fn commit_rerouting(&self, mut tx: Transaction) -> Result<()> {
        changes::announce(&mut *tx, Topic::Attempts).await?;
        changes::commit_routes(tx).await
    }
}
