use unisono::settings::read_file;

fn read(text: &str) -> Result<Vec<(&'static str, String)>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let entries = read_file(file.path()).map_err(|error| error.to_string())?;
    Ok(entries.into_iter().map(|(setting, value)| (setting.name, value.to_lowercase())).collect())
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let expected = vec![("max-unmatched", "5000".to_owned()), ("seal", "false".to_owned())];
    for text in [
        "max-unmatched = 5000\nseal = false\n",
        "\u{feff}# Site settings\r\n\r\nmax-unmatched = 5000\r\nseal = false",
        "MAX_UNMATCHED = 5_000\nSeal = 'False' # trusted\n",
    ] {
        assert_eq!(read(text), Ok(expected.clone()), "{text:?}");
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    for (text, problem) in [
        ("\nsael = true", "line 2: \"sael\" is none of driver, seal"),
        ("\n\ndriver = 'rdma'", "line 3: driver takes auto|shm|xdp|udp|tcp|verbs, not \"rdma\""),
        ("spin-us = 1\nspin_us = 2", "spin-us is set twice"),
        ("seal = true\ndriver = shm", "line 2"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}
