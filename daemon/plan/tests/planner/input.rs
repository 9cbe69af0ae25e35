//! Files as people and spreadsheets save them.

use unisono_plan::{Problem, Traffic};

use crate::problem;

/// The flows in order, or the error.
fn read(text: &str) -> String {
    let show = |Traffic { names, flows }| {
        let flows =
            flows.iter().map(|it| format!("{}>{}={}", names[it.from], names[it.to], it.rate));
        let mut flows: Vec<_> = flows.collect();
        flows.sort();
        flows.join(" ")
    };
    Traffic::read(text).map_or_else(|error| error.to_string(), show)
}

#[test]
fn every_way_of_saving_the_same_traffic_reads_the_same() {
    for text in [
        "from,to,rate\na,b,1250.5\nb,c,3\n",
        "a,b,1250.5\rb,c,3",
        "\u{feff}From , TO,Rate (MB/s)\r\n\r\n a ,\"b\",\"1,250.5\"\r\n,,\r\nb,c,3.0,\r\n",
        "sep=;\nTraffic in May;;\nExported;2024\n;;\nfrom;to;rate\na;b;1.250,5\nb;c;3\nTotal;;1.253,5\n",
        "a;b;1\u{a0}250,5\nb;c;3\n",
        "rate\tnote\tdst\tsrc\n1.2505k\tx, y\tb\ta\n3e0\t\tc\tb\n",
        "# recorded twice\nfrom,to,rate\na,b,1000\nb,c,3\nc,c,9\nfrom,to,rate\na,b,250.5\nc,a,0\n",
        "a   b 1250.5\nb c 3\n",
        ",a,b,c\na,0,1250.5,0\nb,0,0,3\nc,0,0,0\n",
        "Rates\nfrom \\ to;c;b;a\nb;3;-;\na;;1250,5;x\n",
        ",b,c,Grand Total\na,1250.5,,1250.5\nb,,3,3\nGrand Total,1250.5,3,1253.5\n",
        "FROM,A,B,C\na,0,1250.5,0\nb,0,0,3\nc,,,\n",
        "a,b,c\n0,1250.5,0\n0,0,3\n0,0,0\n",
    ] {
        assert_eq!(read(text), "a>b=1250.5 b>c=3", "{text:?}");
    }
}

#[test]
fn numbers_alone_are_a_matrix_only_where_they_cannot_be_rows() {
    assert_eq!(read("0,1,5\n1,2,6\n2,0,7\n"), "0>1=5 1>2=6 2>0=7");
    assert_eq!(read("0,1,5\n2,0,0\n0,7,0\n"), "0>1=1 0>2=5 1>0=2 2>1=7");
    assert_eq!(read("0 4\n3 0\n"), "0>1=4 1>0=3");
    assert_eq!(read("0,1,,\n,0,2,\n,,0,3\n4,,,0\n"), "0>1=1 1>2=2 2>3=3 3>0=4");
    assert_eq!(read(",0,1\n0,0,4\n1,3,0\n"), "0>1=4 1>0=3");
    assert_eq!(read(",0,1,2\n0,0,4,0\n1,3,0,0\n2,0,1,0\n"), "0>1=4 1>0=3 2>1=1");
    assert_eq!(read("node,a,b\na,0,4\nb,3,0\n"), "a>b=4 b>a=3");
    assert_eq!(read("0,1,2,3\n0,4,0,0\n3,0,0,0\n0,0,0,1\n0,0,0,0\n"), "0>1=4 1>0=3 2>3=1");
}

#[test]
fn a_matrix_with_more_rows_than_names_is_refused() {
    let refusal = read("7;\n5;\n6;\n1;2\n1;2;3;4\n");
    assert!(refusal.contains("more rows than its header has nodes"), "{refusal}");
}

#[test]
fn a_number_that_reads_two_ways_follows_the_file_or_is_refused() {
    assert_eq!(read("a,b,\"1,250\""), "a>b=1250");
    assert_eq!(read("a,b,1.250"), "a>b=1.25");
    assert_eq!(read("a;b;1,250"), "a>b=1.25");
    assert_eq!(read("a;b;1.250\nb;c;0,5"), "a>b=1250 b>c=0.5");
    assert_eq!(read("a;b;1.250\nb;c;0.5"), "a>b=1.25 b>c=0.5");
    for text in ["a;b;1.250", "a\tb\t1,250"] {
        assert!(read(text).contains("could be thousands or decimals"), "{text}");
    }
}

#[test]
fn a_mistake_names_its_row() {
    for (row, message) in [
        ("b,c,-4", "the rate -4 is negative"),
        ("b,c,fast", "the rate \"fast\" is not a number"),
        ("b,c,NaN", "is not a number"),
        ("b,c,inf", "is not a number"),
        ("b,c,1e99", "is not between"),
        ("b,c,\"1,23,4\"", "is not a number"),
        ("b,c,1,250", "needs quotes"),
        ("b,c,", "the rate is missing"),
        (",c,1", "the first node is missing"),
        ("b,c\x1b[0m,1", "has a control character"),
        ("b,K\u{fffd}ln,1", "not UTF-8"),
    ] {
        for above in ["from,to,rate\r\na,b,1\r\n\r\n", "# no header\n\na,b,1\n"] {
            let error = read(&format!("{above}{row}\nc,a,1\n"));
            assert!(error.starts_with("row 4: ") && error.contains(message), "{row}: {error}");
        }
    }
    assert!(read("a,b,fast\nb,c,1\n").starts_with("row 1: the rate \"fast\" is not a number"));
    assert_eq!(read(",a,b\na,0,1\nb,-1,0\n"), "row 3: the rate -1 is negative");
    assert_eq!(read("0,1,1,1\n1,0,x,1\n1,1,0,1\n1,1,1,0"), "row 2: the rate \"x\" is not a number");
    for empty in ["", "from,to,rate\n", "a,a,5\na,b,0\n"] {
        assert!(read(empty).starts_with("there is no flow"));
    }
}

#[test]
fn a_mistake_in_the_limits_is_not_taken_for_no_limit() {
    let [nodes, types, distances] =
        [Problem::read_nodes, Problem::read_link_types, Problem::read_distances];
    for (read, text, message) in [
        (nodes, "name,max_degre\na,2\n", "row 1: the column \"max_degre\" is none of"),
        (nodes, "name,ports\nA,2\n", "row 2: A differs from the node a in letter case"),
        (nodes, "a,2\n", "it needs a header"),
        (nodes, "name,max degree\na,2.5\n", "row 2: the max degree 2.5 is not a whole"),
        (nodes, "name,max degree\na,2\na,3\n", "row 3: a is listed twice"),
        (nodes, "name,x,y\na,-1,2\n", "b has no position"),
        (types, "name,capacity\nthin,1\n", "row 2: the price is missing"),
        (distances, "a,b,1\nb,a,2\n", "row 2: b and a are 2 apart here, and 1 above"),
    ] {
        let error = read(&mut problem("a,b,1", 1.0), text).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn no_text_makes_a_reader_panic() {
    let pieces =
        ["from", "to", "rate", "name", "x", "a", "é", "0", "1", "-", ".", "k", "total", "\"", " "];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let piece = |_| {
            rng.choice(pieces).unwrap().to_owned() + rng.choice(["", ",", ",", ";", "\n"]).unwrap()
        };
        let text: String = (0..12).map(piece).collect();
        if let Ok(traffic) = Traffic::read(&text) {
            assert!(traffic.flows.iter().all(|it| it.rate > 0.0 && it.from != it.to), "{text:?}");
        }
        let _ = problem("a,b,1", 1.0).read_nodes(&text);
    }
}
