//! The manual must not point at what is not there.

use std::{
    fs,
    path::{Path, PathBuf},
};

const SOURCE_FOLDERS: [&str; 13] = [
    "types", "sql", "import", "proto", "messages", "node", "client", "cli", "lab", "tests", "demo",
    "redis", "python",
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Each page's path, and its text without the blocks of code.
fn pages() -> Vec<(PathBuf, String)> {
    let mut pages = Vec::new();
    let mut paths =
        vec![root().join("README.md"), root().join("CHANGELOG.md"), root().join("docs")];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|ending| ending == "md") {
            let prose = prose_of(&path);
            pages.push((path, prose));
        }
    }
    pages
}

fn prose_of(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("\n```").step_by(2).collect()
}

/// The name by which a link reaches a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&letter| letter.is_alphanumeric() || letter == '-').collect()
}

#[test]
fn links_lead_to_files_and_headings_that_exist() {
    let mut checked = 0;
    for (page, prose) in pages() {
        for after_label in prose.split("](").skip(1) {
            let (link, _) = after_label.split_once(')').unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{page:?} links to {link}");
            if !heading.is_empty() {
                let is_named = |line: &str| line.starts_with('#') && anchor(line) == heading;
                assert!(prose_of(&target).lines().any(is_named), "{page:?} links to {link}");
            }
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn the_source_files_that_pages_name_exist() {
    let mut checked = 0;
    for (page, prose) in pages() {
        for code in prose.split('`').skip(1).step_by(2) {
            let Some((folder, _)) = code.split_once('/') else { continue };
            if SOURCE_FOLDERS.contains(&folder) && !code.contains(' ') {
                assert!(root().join(code).exists(), "{page:?} names {code}");
                checked += 1;
            }
        }
    }
    assert!(checked > 0);
}
