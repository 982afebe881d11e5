//! From a job's files to the records it will train and validate on.

use std::{
    collections::HashSet,
    io::{BufWriter, Write},
    time::Duration,
};

use sqlx::types::Json;
use tunery_datasets::{Layout, Severity, Split};
use tunery_protocol::{fine_tune::MethodType, run_folder::Level};

use super::{FineTune, JobRow, PICTURES, Spec, TRAINING, VALIDATION};
use crate::{
    Error, Refusal, Result, Service, Transaction,
    blobs::Blob,
    chores::Status,
    files::{self, FileRow, FileStatus, Purpose},
    scratch::{BUFFER_BYTES, Scratch},
};

pub(super) struct Datasets {
    pub training: Dataset,
    validation: Option<Dataset>,
}

pub(super) struct Dataset {
    count: u64,
    /// About how many examples its records make.
    pub examples: u64,
    records: Blob,
    pictures: Option<Blob>,
    /// What the report has to say, since a user of OpenAI's client never sees the report itself.
    warnings: Vec<String>,
}

impl Datasets {
    /// `None` while a file is still being read. Refuses files that the job cannot train on.
    pub async fn load(tx: &mut Transaction, project_id: &str, spec: &FineTune) -> Result<Option<Self>> {
        let training =
            Dataset::load(tx, project_id, &spec.training_file, spec).await.map_err(|e| e.about(TRAINING))?;
        let validation = match &spec.validation_file {
            Some(id) => {
                Dataset::load(tx, project_id, id, spec).await.map_err(|e| e.about(VALIDATION))?.map(Some)
            }
            None => Some(None),
        };
        Ok(training.zip(validation).map(|(training, validation)| Self { training, validation }))
    }
}

/// What a job takes from its datasets, and what it has to say of them.
pub(super) struct Intake {
    training: Blob,
    validation: Option<Blob>,
    pictures: Vec<Blob>,
    notes: Vec<(Level, String)>,
}

impl From<Datasets> for Intake {
    fn from(Datasets { training, validation }: Datasets) -> Self {
        let mut notes = Vec::new();
        for (name, dataset) in [("training", Some(&training)), ("validation", validation.as_ref())] {
            for why in dataset.into_iter().flat_map(|dataset| &dataset.warnings) {
                notes.push((Level::Warn, format!("In the {name} file: {why}")));
            }
        }
        let pictures =
            validation.iter().chain([&training]).filter_map(|dataset| dataset.pictures.clone()).collect();
        Self { training: training.records, validation: validation.map(|own| own.records), pictures, notes }
    }
}

impl FineTune {
    /// If so, its admission takes too long for a request to wait.
    pub(super) fn needs_records_read(&self) -> bool {
        self.validation_file.is_some() || self.hold_out
    }
}

impl Dataset {
    async fn load(tx: &mut Transaction, project_id: &str, id: &str, spec: &FineTune) -> Result<Option<Self>> {
        let file = FileRow::load(&mut **tx, project_id, id).await?;
        let refuse =
            |why: &str| Err(Error::invalid("invalid_file", format!("{} ({id}): {why}", file.filename)));
        if file.purpose != Purpose::FineTune {
            return refuse("It was not uploaded as a dataset. Upload it with the purpose `fine-tune`.");
        }
        let (report, records) = match (file.status, &file.report, file.records_blob_id) {
            (FileStatus::Uploaded, ..) => return Ok(None),
            (FileStatus::Processed, Some(report), Some(records)) => (report, records),
            _ => return refuse(file.status_details.as_deref().unwrap_or("It could not be read.")),
        };
        if let Some(layout) = report.layout.filter(|&layout| method_for(layout) != spec.method) {
            let (asked, suited) = (spec.method, method_for(layout));
            return refuse(&format!(
                "It was read as {layout} data, which the method {asked} cannot train on. Set `method.type` to {suited}, or \
                 if that is a misreading, set a mapping with POST /v1/files/{id}/mapping."
            ));
        }
        let invalid = files::invalid_records(report);
        if let Some(invalid) = invalid.as_ref().filter(|_| !spec.skip_invalid_records) {
            return refuse(&format!(
                "{invalid} GET /v1/files/{id}/report lists them. Mend the file, or set `skip_invalid_records`."
            ));
        }
        let mut codes = HashSet::new();
        let first_of_each =
            report.problems.iter().filter(|p| p.severity == Severity::Warning && codes.insert(&p.code));
        let skipped = invalid.map(|invalid| format!("{invalid} They are skipped."));
        let warnings = skipped.into_iter().chain(first_of_each.map(ToString::to_string)).collect();
        Ok(Some(Self {
            count: report.usable_records(),
            examples: spec.choices.examples(
                spec.method,
                report.usable_records(),
                report.lengths.as_ref().map_or(0, |lengths| lengths.total),
            ),
            records: Blob::load(&mut **tx, records).await?,
            pictures: match file.images_blob_id {
                Some(id) => Some(Blob::load(&mut **tx, id).await?),
                None => None,
            },
            warnings,
        }))
    }
}

pub(super) fn method_for(layout: Layout) -> MethodType {
    match layout {
        Layout::Chat | Layout::Sharegpt | Layout::Alpaca | Layout::PromptCompletion => MethodType::Supervised,
        Layout::Preference => MethodType::Dpo,
        Layout::Text => MethodType::Pretraining,
        Layout::LabelledText => MethodType::TextClassification,
        Layout::LabelledImages => MethodType::ImageClassification,
        Layout::CaptionedImages => MethodType::TextToImage,
    }
}

impl Service {
    pub(crate) async fn admit_job(&self, id: &str) -> Result<Status> {
        let mut tx = self.db().begin().await?;
        let mut job = JobRow::lock(&mut tx, id).await?;
        if !job.awaits_admission(&mut tx).await? {
            return Ok(Status::Done);
        }
        if job.spec.is_command() {
            let status = job.admit_command(&mut tx).await?;
            return Ok(tx.commit().await.map(|()| status)?);
        }
        let spec = job.fine_tune()?;
        let Some(datasets) = Datasets::load(&mut tx, &job.project_id, spec).await? else {
            return Ok(Status::NotYet);
        };
        // What follows reads whole datasets, which is too long to hold a lock for.
        tx.commit().await?;
        let examples = datasets.training.examples;
        let intake = self.read_records(&job, datasets).await?;

        let mut tx = self.db().begin().await?;
        let mut job = JobRow::lock(&mut tx, id).await?;
        if job.awaits_admission(&mut tx).await? {
            if let Spec::FineTune(own) = &mut job.spec
                && own.hyperparameters.is_none()
            {
                own.hyperparameters = Some(own.choices.resolve(own.method, examples));
                let update = sqlx::query("UPDATE jobs SET spec = $2 WHERE id = $1");
                update.bind(id).bind(Json(&job.spec)).execute(&mut *tx).await?;
            }
            job.admit(&mut tx, intake).await?;
        }
        tx.commit().await?;
        Ok(Status::Done)
    }

    /// Compares the validation records with the others, or else holds some out.
    async fn read_records(&self, job: &JobRow, datasets: Datasets) -> Result<Intake> {
        let (spec, count) = (job.fine_tune()?, datasets.validation.as_ref().map(|dataset| dataset.count));
        let mut intake = Intake::from(datasets);
        if let Some((validation, all)) = intake.validation.as_ref().zip(count) {
            let shared = self.overlap(&intake.training, validation).await?;
            if shared > 0 {
                let warning =
                    "validation records are also in the training file, so validation will flatter the model.";
                intake.notes.push((Level::Warn, format!("{shared} of {all} {warning}")));
            }
        } else if spec.hold_out
            && let Some((split, kept, held)) = self.hold_out(job, &intake.training).await?
        {
            let message = format!(
                "Held out {} records for validation, leaving {} to train on. Set `hold_out` to false to train on all.",
                split.validation, split.training
            );
            intake.notes.push((Level::Info, message));
            (intake.training, intake.validation) = (kept, Some(held));
        }
        if spec.choices.early_stopping_patience.is_some() && intake.validation.is_none() {
            let problem = "the training file is too small to hold records out; give a `validation_file`";
            return Err(Error::invalid_value("early_stopping_patience", problem));
        }
        Ok(intake)
    }

    pub(crate) async fn reject_job(&self, id: &str, why: Refusal) -> Result<()> {
        let mut tx = self.db().begin().await?;
        let mut job = JobRow::lock(&mut tx, id).await?;
        if job.awaits_admission(&mut tx).await? {
            job.fail(&mut tx, why.into()).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn hold_out(&self, job: &JobRow, records: &Blob) -> Result<Option<(Split, Blob, Blob)>> {
        let (all, kept, held) = (self.spool_blob(records).await?, self.scratch()?, self.scratch()?);
        let (seed, scratch) = (job.fine_tune()?.seed.into(), self.settings.scratch_dir.clone());
        let splitting = move || -> std::io::Result<Option<(Split, Scratch, Scratch)>> {
            let mut writers = [&kept.0, &held.0].map(|file| BufWriter::with_capacity(BUFFER_BYTES, file));
            let [training, validation] = &mut writers;
            let split = tunery_datasets::hold_out(&all.path(), seed, &scratch, training, validation)?;
            writers.into_iter().try_for_each(|mut writer| writer.flush())?;
            Ok(split.map(|split| (split, kept, held)))
        };
        let Some((split, kept, held)) = tokio::task::spawn_blocking(splitting).await?? else {
            return Ok(None);
        };
        let kept = self.store_blob(&job.project_id, kept.into_stream()?).await?;
        Ok(Some((split, kept, self.store_blob(&job.project_id, held.into_stream()?).await?)))
    }
}

impl JobRow {
    /// Holds on to a fine-tune's records, and queues its first attempt.
    pub(super) async fn admit(&mut self, tx: &mut Transaction, intake: Intake) -> Result<()> {
        let spec = self.fine_tune()?;
        self.set_input(tx, TRAINING, &spec.training_file, Some(&intake.training)).await?;
        if let Some(records) = &intake.validation {
            let file_id = spec.validation_file.as_ref().unwrap_or(&spec.training_file);
            self.set_input(tx, VALIDATION, file_id, Some(records)).await?;
        }
        for blob in &intake.pictures {
            self.set_input(tx, &format!("{PICTURES}{}", blob.id), &spec.training_file, Some(blob)).await?;
        }
        for (level, message) in intake.notes {
            self.note(tx, level, &message).await?;
        }
        self.queue_next(tx, Duration::ZERO).await
    }

    pub(super) async fn awaits_admission(&self, tx: &mut Transaction) -> Result<bool> {
        let attempt = sqlx::query("SELECT FROM attempts WHERE job_id = $1").bind(&self.id);
        Ok(!self.status.is_final() && attempt.fetch_optional(&mut **tx).await?.is_none())
    }

    pub(super) async fn set_input(
        &self,
        tx: &mut Transaction,
        name: &str,
        file_id: &str,
        records: Option<&Blob>,
    ) -> Result<()> {
        sqlx::query(
            "INSERT INTO job_inputs (job_id, name, file_id, blob_id) VALUES ($1, $2, $3, $4)
             ON CONFLICT (job_id, name) DO UPDATE SET blob_id = $4",
        )
        .bind(&self.id)
        .bind(name)
        .bind(file_id)
        .bind(records.map(|blob| blob.id))
        .execute(&mut **tx)
        .await?;
        Ok(())
    }
}
