//! Pairs of answers whose winner is named by a third column.

use super::column::Column;
use super::fields::Field;
use super::path::Path;
use crate::fault::quoted;
use crate::question::{Change, Question};
use crate::value::{is_one_of, same_name};

const STEMS: &str = "response output answer completion summary conversation human_ref";
/// The endings of the two sides' names, and that of a third, which would make them options of a quiz.
const ENDINGS: [[&str; 3]; 3] = [["a", "b", "c"], ["0", "1", "2"], ["1", "2", "3"]];
/// A number under one of these names points at a side. Under the others, 1 may also mean "yes, the first".
const POINTERS: &str = "better_response_id winner choice best";
const VERDICTS: &str =
    "preference overall_preference preferred preferred_response better chosen label labels";
const TIES: &str = "tie tie_bothbad both_bad both neither draw equal same";

/// The sources of the two sides and of who wins. `None` if the file has no such pairs, and a doubt
/// if it has but the winner is not certain.
pub fn detect(columns: &[Column]) -> Option<Result<[(Field, Path); 4], Question>> {
    let find = |name: &str| columns.iter().find(|column| same_name(&column.name, name));
    let (stem, [a, b, _], first, second) = STEMS.split(' ').find_map(|stem| {
        let side = |end: &str| find(&format!("{stem}{end}"));
        let endings = ENDINGS.into_iter().find(|endings| side(endings[0]).is_some())?;
        side(endings[2]).is_none().then_some((stem, endings, side(endings[0])?, side(endings[1])?))
    })?;
    let wins = if let (Some(first), Some(second)) = (find("winner_model_a"), find("winner_model_b")) {
        (a == "a" && first.has_flags() && second.has_flags())
            .then(|| [first, second].map(|column| Path::column(&column.name)))
    } else {
        let verdict = POINTERS.split(' ').chain(VERDICTS.split(' ')).find_map(find)?;
        let holds_only = |sides: &[String; 2]| {
            let is_known =
                |value: &str| sides.iter().any(|side| Path::equal(value, side)) || is_one_of(value, TIES);
            verdict.holds_only(is_known)
        };
        let mut spellings = ["model_", "model ", "response_", "response ", &format!("{stem}_")]
            .map(|start| [a, b].map(|end| format!("{start}{end}")))
            .to_vec();
        let bare_is_certain = match a {
            "0" => is_one_of(&verdict.name, POINTERS),
            // With ones alone, the column may yet count from 0.
            "1" => !verdict.holds_only(|value| !Path::equal(value, "2")),
            _ => true,
        };
        spellings.extend(bare_is_certain.then(|| [a, b].map(str::to_owned)));
        // Stanford Human Preferences, where 1 is for A.
        spellings
            .extend((stem == "human_ref" && verdict.name == "labels").then(|| ["1", "0"].map(str::to_owned)));
        let has_winners = !verdict.holds_only(|value| is_one_of(value, TIES));
        let sides = spellings.into_iter().find(holds_only).filter(|_| has_winners);
        sides.map(|sides| sides.map(|side| Path::equals(&verdict.name, &side)))
    };
    let (first_name, second_name) = (quoted(&first.name), quoted(&second.name));
    let ask = |doubt: &str| {
        let question = Question::new(format!(
            "{first_name} and {second_name} seem to be rival answers, but {doubt}. Map them as `first` and \
             `second`, with tests such as \"winner = 1\" or \"score_a > score_b\" as `first_wins` and \
             `second_wins`."
        ));
        question.model(Change::AddColumns(vec![
            ("first", first.name.clone()),
            ("second", second.name.clone()),
            ("first_wins", "COLUMN = VALUE".into()),
            ("second_wins", "COLUMN = OTHER".into()),
        ]))
    };
    Some(match wins {
        None => Err(ask("which of them wins is not certain")),
        Some(_) if first.has_lists() && !first.has_turns() => {
            Err(ask("each is a list, of which a path such as name[0] takes one item"))
        }
        Some([first_wins, second_wins]) => Ok([
            (Field::Chosen, Path::column(&first.name)),
            (Field::Rejected, Path::column(&second.name)),
            (Field::FirstWins, first_wins),
            (Field::SecondWins, second_wins),
        ]),
    })
}
