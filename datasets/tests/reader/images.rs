use serde_json::{Value, json};
use tunery_datasets::{Layout, Limits};

use crate::support::*;

/// A zip of different images under these names, and of some text files.
fn archive(images: &[&str], texts: &[(&str, &str)]) -> Vec<u8> {
    let texts = texts.iter().map(|(name, text)| (*name, text.as_bytes().to_vec()));
    zip(images.iter().copied().zip((1..).map(png)).chain(texts))
}

#[test]
fn labels_come_from_folders_or_names() {
    for (images, labels) in [
        (["pets/cat/1.png", "pets/cat/2.PNG", "pets/dog/1"], ["cat", "cat", "dog"]),
        (["n01/images/a.png", "n01/images/b.png", "n02/images/a.png"], ["n01", "n01", "n02"]),
        (["car/1.png", "test_tube/1.png", "train/1.png"], ["car", "test_tube", "train"]),
        (
            ["images/Bengal_12.png", "images/Bengal_3.png", "images/great_pyrenees_1.png"],
            ["Bengal", "Bengal", "great_pyrenees"],
        ),
        (["cat.0.png", "cat.1.png", "dog (2).png"], ["cat", "cat", "dog"]),
    ] {
        let read = read(archive(
            &images,
            &[("__MACOSX/._1.png", ""), ("Thumbs.db", ""), ("stats.json", "{\"n\": 3}")],
        ));
        read.clean(Layout::LabelledImages);
        assert_eq!((read.field("image"), read.field("label")), (images.to_vec(), labels.to_vec()));
    }
    for images in [["IMG_1.png", "IMG_2.png", "DSC_1.png"], ["images/1.png", "images/2.png", "masks/1.png"]] {
        read(archive(&images, &[])).assert_asks("file_pattern");
    }
    let patterned = mapped(
        archive(&["a/01-red_x.png", "b/02-dark_blue_y.png"], &[]),
        json!({"file_pattern": "*-{label}_*"}),
    );
    assert_eq!(patterned.field("label"), ["red", "dark_blue"]);
}

#[test]
fn only_the_training_split_is_read() {
    let archive = archive(&["d/train/a/1.png", "d/train/b/1.png", "d/val/a/1.png", "d/val/b/1.png"], &[]);
    let default = read(&archive);
    assert_eq!(
        (default.field("image"), default.count("partly_read")),
        (vec!["d/train/a/1.png", "d/train/b/1.png"], 1)
    );
    assert_eq!(mapped(&archive, json!({"folder": "val"})).field("image"), ["d/val/a/1.png", "d/val/b/1.png"]);
}

#[test]
fn splits_are_found_beside_other_folders_and_in_a_table() {
    let images = ["seg_pred/1.png", "seg_test/a/2.png", "seg_train/a/3.png", "seg_train/b/4.png"];
    assert_eq!(read(archive(&images, &[])).field("image"), images[2..]);

    let listed =
        archive(&["1.png", "2.png"], &[("all.csv", "image,label,split\n1.png,a,train\n2.png,b,test\n")]);
    assert_eq!((read(&listed).field("image"), read(&listed).count("unlisted_images")), (vec!["1.png"], 0));
    assert_eq!(mapped(&listed, json!({"folder": "test"})).field("image"), ["2.png"]);
}

#[test]
fn damage_in_the_middle_of_an_image_is_found() {
    let (frame, scan) = (
        &b"\xff\xd8\xff\xc0\0\x0b\x08\0\x02\0\x02\x01\x01\x11\0"[..],
        &b"\xff\xda\0\x08\x01\x01\0\0\x3f\0"[..],
    );
    let jpeg = |data: &[u8]| [frame, scan, data, b"\xff\xd9"].concat();
    let mut resized = png(9);
    resized[19] ^= 1;
    for (image, is_sound) in [
        (jpeg(b"a\xff\0b\xff\xd0c\xff\xff\xd1d"), true),
        (jpeg(&[b"a\xff\xd0b", scan, b"c\xff\xd0d"].concat()), true),
        ([jpeg(b"a"), b"\xff\x42 a camera's notes".to_vec()].concat(), true),
        (jpeg(b"a\xff\x42b"), false),
        (jpeg(b"a\xff\xd0b\xff\xd2c"), false),
        (jpeg(&jpeg(b"a")), false),
        (resized, false),
    ] {
        let read = read(tar([("a/1", &image), ("b/2", &png(1))]));
        assert_eq!(read.count("unreadable_image"), u64::from(!is_sound), "{image:x?}");
    }
}

#[test]
fn a_table_labels_images_however_it_names_them() {
    let images = ["train/x1.png", "train/x2.png", "train/x3.png", "test/x4.png"];
    for table in [
        "file_name,label\ntrain/x1.png,a\n./train/x2.png,b\ntest/x4.png,a\n",
        "id,breed\nx1,a\nx2,b\n",
        "path;class\nC:\\data\\train\\X1.PNG;a\n/home/me/x2.png;b\n",
    ] {
        let read = read(archive(&images, &[("labels.csv", table), ("classes.csv", "n,name\n0,a\n1,b\n")]));
        read.clean(Layout::LabelledImages);
        assert_eq!(
            (read.field("image"), read.field("label")),
            (images[..2].to_vec(), vec!["a", "b"]),
            "{table}"
        );
        assert_eq!(read.count("unlisted_images"), 1);
    }
    let table = "image,label\ndog/1.png,a\n2.png,a\n../cat/1.png,a\n";
    let wrong = read(archive(&["cat/1.png", "cat/2.png", "dog/2.png"], &[("meta/labels.csv", table)]));
    assert_eq!(
        (wrong.count("missing_image"), wrong.count("ambiguous_image"), wrong.field("image")),
        (1, 1, vec!["cat/1.png"])
    );
}

#[test]
fn captions_come_from_a_table_or_a_file_beside_each() {
    let lines = jsonl(&[
        json!({"file_name": "a.png", "text": "A cat"}),
        json!({"file_name": "b.png", "text": "A dog"}),
    ]);
    for texts in [
        vec![("s/metadata.jsonl", &*lines)],
        vec![("s/metadata.csv", "file_name,prompt\na.png,A cat\nb.png,A dog\n")],
        vec![("captions.txt", "image,caption\na.png,A cat\nb.png,A dog\n")],
        vec![("s/a.txt", "\u{feff}A cat\r\n"), ("s/b.txt", "A dog"), ("s/a.json", "{}")],
    ] {
        let read = read(archive(&["s/a.png", "s/b.png"], &texts));
        read.clean(Layout::CaptionedImages);
        assert_eq!(
            (read.field("image"), read.field("text")),
            (vec!["s/a.png", "s/b.png"], vec!["A cat", "A dog"])
        );
    }
    assert_eq!(
        read(archive(&["a.png", "b.png"], &[("a.txt", "A cat")])).places("missing_field"),
        [(Some(2), None)]
    );
    read(archive(&["a.png"], &[("a.txt", "0 0.5 0.5 0.1 0.1")])).assert_asks("no labels or captions");
    let alone = read(&lines);
    assert_eq!((alone.report.layout, alone.count("missing_image")), (Some(Layout::CaptionedImages), 2));
}

#[test]
fn illustrations_do_not_make_a_text_dataset_one_of_images() {
    let lines = jsonl(&vec![json!({"text": "Some words"}); 300]);
    read(archive(&["assets/logo.png", "docs/plot.png"], &[("data.jsonl", &lines)])).clean(Layout::Text);
}

#[test]
fn unreadable_and_oversized_images_are_named() {
    // A thumbnail's end marker, a frame of 2 × 2 pixels, and a scan.
    let jpeg = b"\xff\xd8\xff\xe1\0\x04\xff\xd9\xff\xc0\0\x0b\x08\0\x02\0\x02\x01\x01\x11\0\xff\xda\0\x08\x01\x01\0\0\x3f\0\x55\xff\xd9";
    let (whole, mut flipped) = (png(9), png(9));
    flipped[43] ^= 1;
    let files = [
        ("a/1.png", &whole[..]),
        ("a/2.png", &whole[..whole.len() - 12]),
        ("a/3.png", &flipped),
        ("a/4.jpg", b"<html>Not found</html>"),
        ("b/5.jpg", &jpeg[..jpeg.len() - 2]),
        ("b/6.jpg", jpeg),
        ("b/7.png", &png(101)),
        ("b/8.png", &whole),
    ];
    let read = read_as("", tar(files), Value::Null, Limits { image_pixels: 100, ..Limits::default() });
    assert_eq!(read.field("image"), ["a/1.png", "b/6.jpg", "b/8.png"]);
    assert_eq!(
        (read.count("unreadable_image"), read.count("image_too_large"), read.count("conflicting_labels")),
        (4, 1, 1)
    );
    assert!(read.report.first_error().unwrap().message.contains("a/2.png"));
}

#[test]
fn parquet_holds_images_in_structs() {
    let schema =
        "required group image { required binary bytes; required binary path (UTF8); } required int64 label;";
    let leaves = vec![
        Leaf::Bytes(vec![png(1), png(2)]),
        Leaf::Bytes(vec![vec![], vec![]]),
        Leaf::Integers(vec![0, 1]),
    ];
    let file = parquet(schema, leaves, None);
    assert_eq!(read(&file).field("image"), ["#1/image", "#2/image"]);
    assert_eq!(
        read(tar([("a.parquet", file)])).clean(Layout::LabelledImages)[1]["image"],
        "a.parquet#2/image"
    );
}
