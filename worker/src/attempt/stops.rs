//! Acting on requests to save, suspend and cancel.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;
use tunery_protocol::{run_folder::StopRequest, worker::Assignment};

use super::Attempt;
use crate::run_folder::SCRIPT;

/// How long a child gets to save at shutdown before it is killed.
pub const SUSPEND_PATIENCE: Duration = Duration::from_secs(15);
/// How long a replica gets to finish its requests. One client that stops reading could hold it for ever.
const DRAIN_PATIENCE: Duration = Duration::from_secs(300);
const FIRST_REPEAT: Duration = Duration::from_secs(1);
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);

impl Attempt {
    pub(super) fn wanted_stop(&self) -> Option<StopRequest> {
        let leaving = self.backend.runs_children() && self.shift.worker.shutdown.is_cancelled();
        self.assignment.borrow().stop.max(leaving.then_some(StopRequest::Suspend))
    }

    pub(super) async fn stop_beyond(&self, level: Option<StopRequest>) -> StopRequest {
        let (mut changes, shutdown) = (self.assignment.clone(), &self.shift.worker.shutdown);
        loop {
            if let Some(stop) = self.wanted_stop().filter(|&stop| Some(stop) > level) {
                return stop;
            }
            tokio::select! {
                Ok(()) = changes.changed() => {}
                () = shutdown.cancelled(), if !shutdown.is_cancelled() => {}
                else => std::future::pending().await,
            }
        }
    }

    pub(super) async fn enforce_stops(&self) -> Infallible {
        let stop = tokio::select! {
            stop = self.stop_beyond(None) => stop,
            never = self.pass_on_saves() => match never {},
        };
        // What has not started has nothing to save, and would only go on waiting in the queue.
        if stop == StopRequest::Suspend
            && self.folder.is_claimed().await.unwrap_or(true)
            && self.folder.request(StopRequest::Suspend).await.is_ok()
        {
            let out_of_time = async {
                self.shift.worker.shutdown.cancelled().await;
                sleep(SUSPEND_PATIENCE).await;
            };
            let Assignment { serves, own_code, .. } = *self.assignment.borrow();
            let grace = Duration::from_secs(self.site().profile.checkpoints.command_grace_seconds.into());
            tokio::select! {
                () = sleep(DRAIN_PATIENCE), if serves => {}
                () = sleep(grace), if own_code => {}
                _ = self.stop_beyond(Some(StopRequest::Suspend)) => {}
                () = out_of_time => {}
            }
        }
        // Repeated, since a submission may be under way, or the controller may be down.
        let mut pause = FIRST_REPEAT;
        loop {
            let surely_submitted = self.assignment.borrow().submitted;
            if surely_submitted || self.folder.has(SCRIPT).await.unwrap_or(true) {
                match self.kill().await {
                    Ok(()) if surely_submitted => return std::future::pending().await,
                    Ok(()) => {}
                    Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot stop the attempt"),
                }
            }
            sleep(pause).await;
            pause = (pause * 3).min(REPEAT_INTERVAL);
        }
    }

    async fn pass_on_saves(&self) -> Infallible {
        let (mut changes, mut passed_on) = (self.assignment.clone(), 0);
        loop {
            let asked = changes
                .wait_for(|assignment| assignment.saves_asked > passed_on)
                .await
                .map(|now| now.saves_asked);
            let Ok(asked) = asked else { return std::future::pending().await };
            match self.folder.write("save", asked.to_string()).await {
                Ok(()) => passed_on = asked,
                Err(_) => sleep(FIRST_REPEAT).await,
            }
        }
    }

    pub(super) async fn kill(&self) -> anyhow::Result<()> {
        // Fails while there is no folder, when there is no supervisor to read it either.
        _ = self.folder.request(StopRequest::Cancel).await;
        self.backend.kill(&self.folder).await
    }
}
