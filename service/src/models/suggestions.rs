//! The models that suit a method, for someone who has none in mind.

use tunery_protocol::{
    fine_tune::MethodType::{self, *},
    model::Modality,
};

use crate::{Result, Service, access::Caller};

const INSTRUCTED: &[MethodType] = &[Supervised, Dpo];
const LANGUAGE: &[MethodType] = &[Supervised, Dpo, Pretraining];
/// Smallest first. Each has safetensors weights, and needs no code of its own.
const WELL_KNOWN: &[(&[MethodType], &str, &str)] = &[
    (INSTRUCTED, "HuggingFaceTB/SmolLM2-135M-Instruct", "135M parameters; trains on a CPU"),
    (INSTRUCTED, "Qwen/Qwen2.5-1.5B-Instruct", "1.5B parameters"),
    (INSTRUCTED, "Qwen/Qwen2.5-7B-Instruct", "7.6B parameters"),
    (INSTRUCTED, "meta-llama/Llama-3.1-8B-Instruct", "8B parameters; gated, so it needs the secret HF_TOKEN"),
    (&[Pretraining], "HuggingFaceTB/SmolLM2-135M", "135M parameters; trains on a CPU"),
    (&[Pretraining], "Qwen/Qwen2.5-1.5B", "1.5B parameters"),
    (&[Pretraining], "Qwen/Qwen2.5-7B", "7.6B parameters"),
    (&[TextClassification], "distilbert/distilbert-base-uncased", "67M parameters; English; trains on a CPU"),
    (&[TextClassification], "FacebookAI/roberta-base", "125M parameters; English"),
    (&[TextClassification], "FacebookAI/xlm-roberta-base", "279M parameters; 100 languages"),
    (&[ImageClassification], "timm/resnet18.a1_in1k", "12M parameters; trains on a CPU"),
    (&[ImageClassification], "timm/resnet50.a1_in1k", "26M parameters"),
    (&[ImageClassification], "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k", "87M parameters"),
    (&[TextToImage], "stable-diffusion-v1-5/stable-diffusion-v1-5", "512 pixels"),
    (&[TextToImage], "stabilityai/stable-diffusion-xl-base-1.0", "1024 pixels"),
];
/// Of the project's own models, and of the bases that they were tuned from.
const RECENT: usize = 4;

#[derive(Debug)]
pub struct Suggestion {
    pub id: String,
    pub note: &'static str,
    /// Whether it was tuned or imported in this project.
    pub is_own: bool,
}

impl Service {
    /// The operator's names and patterns for base models. With none, any may be used.
    pub fn allowed_models(&self) -> &[String] {
        &self.settings.allowed_models
    }

    /// Bases that the project has used for such work, well-known ones, the operator's, and the project's results.
    pub async fn suggest_models(&self, caller: &Caller, method: MethodType) -> Result<Vec<Suggestion>> {
        let related = if method.modality() == Modality::Text { LANGUAGE.to_vec() } else { vec![method] };
        let recent: Vec<(String, String)> = sqlx::query_as(
            "SELECT id, base_model->>'name' FROM models
             WHERE project_id = $1 AND checkpoint_id IS NULL AND coalesce(method, 'supervised') = ANY ($2)
             ORDER BY created_at DESC LIMIT 50",
        )
        .bind(&caller.project_id)
        .bind(related.iter().map(ToString::to_string).collect::<Vec<_>>())
        .fetch_all(self.db())
        .await?;

        let mut offered: Vec<Suggestion> = Vec::new();
        let mut offer = |id: &str, note, most| {
            if offered.len() < most
                && self.require_allowed(id).is_ok()
                && offered.iter().all(|other| other.id != id)
            {
                offered.push(Suggestion { id: id.to_owned(), note, is_own: false });
            }
        };
        for (_, base) in recent.iter().filter(|(_, base)| !super::is_own(base)) {
            offer(base, "Used in this project", RECENT);
        }
        for (_, id, note) in WELL_KNOWN.iter().filter(|(methods, ..)| methods.contains(&method)) {
            offer(id, note, usize::MAX);
        }
        let is_for_other_work = |name: &str| {
            WELL_KNOWN.iter().any(|(methods, id, _)| *id == name && !related.contains(&methods[0]))
        };
        for name in
            self.allowed_models().iter().filter(|name| !name.ends_with('*') && !is_for_other_work(name))
        {
            offer(name, "On the operator's list", usize::MAX);
        }
        let own = recent.into_iter().take(RECENT);
        offered.extend(own.map(|(id, _)| Suggestion { id, note: "Made in this project", is_own: true }));
        Ok(offered)
    }
}
