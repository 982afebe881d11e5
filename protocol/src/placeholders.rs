//! `${{inputs.x}}` and `${{outputs.y}}`, in a command or in a variable's value.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placeholder<'a> {
    Input(&'a str),
    Output(&'a str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Plain,
    Shell,
}

/// Replaces each placeholder with its path. An error is the placeholder that `path_of` does not know.
pub fn fill(
    text: &str,
    syntax: Syntax,
    path_of: impl Fn(Placeholder<'_>) -> Option<String>,
) -> Result<String, &str> {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some(start) = rest.find("${{") {
        filled.push_str(&rest[..start]);
        rest = &rest[start..];
        let whole = &rest[..rest.find("}}").ok_or(rest)? + 2];
        let path = match whole[3..whole.len() - 2].trim().split_once('.') {
            Some(("inputs", name)) => path_of(Placeholder::Input(name)),
            Some(("outputs", name)) => path_of(Placeholder::Output(name)),
            _ => None,
        };
        let path = path.ok_or(whole)?;
        filled += &if syntax == Syntax::Shell { quoted(&path, open_quote(&filled)) } else { path };
        rest = &rest[whole.len()..];
    }
    Ok(filled + rest)
}

/// The quotation that a shell is inside of after reading this much.
fn open_quote(script: &str) -> Option<char> {
    // Innermost last. `$(` starts afresh, even between double quotes.
    let (mut open, mut before) = (Vec::new(), ' ');
    for letter in script.chars() {
        let starts_word = before.is_whitespace() || ";&|(".contains(before);
        let previous = std::mem::replace(&mut before, letter);
        match (open.last().copied(), letter) {
            (Some('\\'), _) => (_, before) = (open.pop(), '_'),
            (Some('#'), '\n') | (Some('\''), '\'') | (Some('"'), '"') | (Some('('), ')') => _ = open.pop(),
            (Some('#' | '\''), _) => {}
            (_, '\\') => open.push(letter),
            (Some('"'), '(') if previous == '$' => open.push(letter),
            (Some('"'), _) => {}
            (_, '#') if starts_word => open.push(letter),
            (_, '\'' | '"' | '(') => open.push(letter),
            _ => {}
        }
    }
    open.pop().filter(|letter| "'\"".contains(*letter))
}

/// Most paths need no quoting, and so are right even in a here-document or a nested command.
fn quoted(path: &str, open: Option<char>) -> String {
    if path.chars().all(|letter| letter.is_alphanumeric() || "/._-+@:,".contains(letter)) {
        return path.to_owned();
    }
    let open = open.map(String::from).unwrap_or_default();
    format!("{open}'{}'{open}", path.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_path_reaches_the_program_whole_however_it_is_quoted() {
        for path in ["/plain/x.csv", "/a b/$HOME`id`", "/it's \"so\"\\;*"] {
            let script =
                r#"printf '%s\n' \' ${{inputs.x}} "a=${{ inputs.x }}" 'b=${{outputs.x}}' "'"${{inputs.x}}"#;
            let script = fill(script, Syntax::Shell, |_| Some(path.to_owned())).unwrap();
            let said = std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(String::from_utf8(said).unwrap(), format!("'\n{path}\na={path}\nb={path}\n'{path}\n"));
        }
    }

    #[test]
    fn what_is_unknown_is_named() {
        let known = |name: Placeholder<'_>| (name == Placeholder::Input("x")).then(|| "a b".to_owned());
        assert_eq!(fill("${x} ${{inputs.x}}", Syntax::Plain, known).as_deref(), Ok("${x} a b"));
        for wrong in ["${{outputs.x}}", "${{input.x}}", "${{}}", "${{inputs.x}"] {
            assert_eq!(fill(&format!("é {wrong}"), Syntax::Plain, known), Err(wrong));
        }
    }
}
