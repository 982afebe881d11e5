//! The fields of each layout, and the names that people give them.

use crate::Layout;
use crate::value::is_one_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Messages,
    System,
    Tools,
    History,
    Prompt,
    Input,
    Reasoning,
    Completion,
    Chosen,
    Rejected,
    Text,
    Label,
    Image,
    Desirable,
    Undesirable,
    FirstWins,
    SecondWins,
    Split,
}

use Field::*;

impl Field {
    pub const ALL: [Field; 18] = [
        Messages,
        System,
        Tools,
        History,
        Prompt,
        Input,
        Reasoning,
        Completion,
        Chosen,
        Rejected,
        Text,
        Label,
        Image,
        Desirable,
        Undesirable,
        FirstWins,
        SecondWins,
        Split,
    ];

    /// What a mapping calls the field. Alpaca has its own words for two of them.
    pub fn name(self, layout: Layout) -> &'static str {
        match self {
            Prompt if layout == Layout::Alpaca => "instruction",
            Completion if layout == Layout::Alpaca => "output",
            _ => self.aliases().split(' ').next().unwrap_or_default(),
        }
    }

    pub fn named(name: &str) -> Option<Field> {
        let is_called = |field: &Field| {
            [Layout::Chat, Layout::Alpaca].iter().any(|layout| field.name(*layout) == name)
                || field.side() == Some(name)
        };
        Self::ALL.into_iter().find(is_called)
    }

    /// What a mapping calls a pair's answers where it is for each record to say which wins.
    pub fn side(self) -> Option<&'static str> {
        match self {
            Chosen => Some("first"),
            Rejected => Some("second"),
            _ => None,
        }
    }

    /// Column names that mean this field, the likeliest first.
    pub fn aliases(self) -> &'static str {
        match self {
            Messages => "messages conversations conversation contents dialog dialogue chat turns",
            System => "system system_prompt system_message system_instruction system_msg sys_prompt preamble",
            Tools => "tools functions tool_config",
            History => "history chat_history",
            Prompt => {
                "prompt instruction instructions question query problem user human user_message user_input \
                 input inputs input_text text_input q"
            }
            Input => "input context passage question",
            Reasoning => "reasoning reasoning_content thinking complex_cot cot chain_of_thought",
            Completion => {
                "completion output response answer assistant solution reply target targets outputs \
                 output_text target_text assistant_response generated_solution bot a"
            }
            Chosen => {
                "chosen preferred_output preferred_completion preferred preferred_response chosen_response \
                 response_chosen chosen_answer text_chosen accepted response_j"
            }
            Rejected => {
                "rejected non_preferred_output non_preferred_completion non_preferred dispreferred \
                 non_preferred_response rejected_response response_rejected rejected_answer \
                  text_rejected response_k"
            }
            Text => {
                "text caption sentence content review tweet utterance document message comment body \
                 review_text comment_text tweet_text sms description article"
            }
            Label => {
                "label labels class category intent sentiment target topic emotion tag class_name label_name \
                 class_label breed species"
            }
            Image => {
                "image file_name images image_path image_file image_name image_id img file path file_path"
            }
            Desirable => {
                "desirable label kto_tag is_desirable is_good is_correct correct thumbs_up feedback weight"
            }
            Undesirable => "undesirable is_undesirable is_bad is_rejected thumbs_down",
            FirstWins => "first_wins",
            SecondWins => "second_wins",
            Split => "split set subset partition usage data_set dataset data_split dataset_split split_name",
        }
    }

    pub fn required(layout: Layout) -> &'static [Field] {
        match layout {
            Layout::Chat | Layout::Sharegpt => &[Messages],
            Layout::Alpaca | Layout::PromptCompletion => &[Prompt, Completion],
            Layout::Preference => &[Chosen, Rejected],
            Layout::Text => &[Text],
            Layout::LabelledText => &[Text, Label],
            Layout::LabelledImages => &[Image, Label],
            Layout::CaptionedImages => &[Image, Text],
        }
    }

    pub fn optional(layout: Layout) -> &'static [Field] {
        match layout {
            Layout::Chat | Layout::Sharegpt => &[Split, System, Tools, Completion, Desirable, Undesirable],
            Layout::Alpaca => &[Split, Input, System, Tools, History, Reasoning, Desirable, Undesirable],
            Layout::PromptCompletion => &[Split, Desirable, Undesirable],
            Layout::Preference => {
                &[Split, Messages, Prompt, Input, System, Tools, History, FirstWins, SecondWins]
            }
            _ => &[Split],
        }
    }

    pub fn is_in(self, layout: Layout) -> bool {
        Self::required(layout).contains(&self) || Self::optional(layout).contains(&self)
    }
}

/// Columns that hold pictures or sound, without which a record's text makes no sense.
pub const MEDIA: &str = "image images video videos audio audios";

/// Whether a column is bookkeeping, whose loss is not worth a word.
pub fn is_bookkeeping(name: &str) -> bool {
    const NAMES: &str = "id idx index uid uuid key no url source meta metadata timestamp date created_at \
        lang language language_score token_count dump file_path dataset license schema_version \
        parallel_tool_calls unnamed_0 column_1 __index_level_0__";
    is_one_of(name, NAMES) || (name.to_lowercase().ends_with("_id") && !is_one_of(name, "safer_response_id"))
}

/// Whether a word in a table's row is likely to be a column's name.
pub fn is_column_name(name: &str) -> bool {
    let known = is_one_of(name, "id idx index title")
        || Field::ALL.iter().any(|&field| field != Split && is_one_of(name, field.aliases()));
    // "Question?" is something said, not a heading.
    known && name.trim().len() > 1 && !name.trim().ends_with(['?', '!', '.'])
}
