//! What a dry run adds to its preflight.

use tunery_protocol::{
    run_folder::{Cause, Outcome},
    site::Resources,
    worker::{Brief, Ending},
};

use super::{Attempt, submit::refused};
use crate::backend::SubmitError;

impl Attempt {
    /// The script that training would get, and what the scheduler says to it.
    pub(super) async fn rehearse(
        &self,
        brief: &Brief,
        resources: &Resources,
        ending: &mut Ending,
    ) -> anyhow::Result<()> {
        let (cluster, requester) = (self.site().cluster(), self.requester(brief));
        let placement = match cluster.place(resources, requester.priority).await {
            Ok(placement) => placement,
            Err(why) => {
                (ending.outcome, ending.cause, ending.message) =
                    (Outcome::Error, Some(Cause::Refused), Some(why));
                return Ok(());
            }
        };
        // `sbatch --test-only` passes this, though the job would then never start. Only a QOS can allow it.
        let inventory = cluster.survey().borrow().inventory.clone();
        let limits = placement
            .time_limit_minutes
            .zip(inventory.partition(placement.partition.as_ref()).and_then(|found| found.max_time_minutes));
        let warning = limits.filter(|(asked, most)| asked > most).map(|(asked, most)| {
            format!("The partition's time limit is {most} minutes, not {asked}. Lower `time_limit_minutes`.")
        });
        let python = self.site().python_for_command(brief.work.environment(), &|_| ()).await?;
        let script = cluster.script(&self.site().launch(&self.folder, &python, placement, requester)?, &[]);
        let (accepted, answer) = match cluster.rehearse(&script).await {
            Ok(answer) => (Some(true), answer),
            Err(SubmitError::Unclear(answer)) => (None, answer),
            Err(SubmitError::Refused { why: answer, .. }) => {
                *ending = Ending {
                    preflight: ending.preflight.take(),
                    allocation: ending.allocation,
                    ..refused(&answer)
                };
                (Some(false), answer)
            }
        };
        if let Some(preflight) = ending.preflight.as_mut().and_then(|preflight| preflight.as_object_mut()) {
            if let Some(warnings) = preflight.get_mut("warnings").and_then(|warnings| warnings.as_array_mut())
            {
                warnings.extend(warning.map(Into::into));
            }
            preflight.insert("script".into(), script.into());
            preflight
                .insert("sbatch_test".into(), serde_json::json!({"accepted": accepted, "answer": answer}));
        }
        Ok(())
    }
}
