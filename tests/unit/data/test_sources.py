"""Every storage format gives the same images and labels, and obeys the same rule for splits.

Each image is filled with one value, its id, so a test can tell exactly which images were loaded.
"""

import io
import json
import struct
import unicodedata
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from timm.data.imagenet_info import ImageNetInfo
from torch import nn

import feint
from feint.io.directories import RESULT_FILE

CLASSES = ["toaster", "cat", "dog"]
SPLIT_ROWS = {"train": [(10, 1), (11, 2)], "val": [(20, 2), (21, 1)], "test": [(30, 1), (31, 0)]}
ROWS = [(1, 2), (2, 0), (3, 1)]  # (image id, class index)


def create_model(classes=CLASSES):
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(classes)))
    return feint.Classifier(net, classes=classes)


def load_rows(source, classes=CLASSES, **options):
    data = feint.load_data(source, create_model(classes), **options)
    labels = [None] * len(data) if data.labels is None else data.labels.tolist()
    return sorted(zip((data.images[:, 0, 0, 0] * 255).round().int().tolist(), labels, strict=True))


def encode_image(image_id):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), (image_id,) * 3).save(buffer, "PNG")
    return buffer.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return path


def write_images(directory, rows=ROWS):
    for image_id, _ in rows:
        write_file(directory / f"{image_id}.png", encode_image(image_id))


def write_class_directories(directory, rows=ROWS, classes=CLASSES):
    for row in rows:
        write_images(directory / classes[row[1]], [row])


def write_parquet(path, rows=ROWS, classes=CLASSES, **columns):
    images = [{"bytes": encode_image(image_id), "path": None} for image_id, _ in rows]
    table = pa.table({"image": images, "label": [label for _, label in rows], **columns})
    features = {"label": {"names": classes, "_type": "ClassLabel"}} if classes else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(metadata), path)
    return path


def create_arrays(rows=ROWS):
    images = np.stack([np.full((8, 8), image_id, np.uint8) for image_id, _ in rows])
    return images, np.array([label for _, label in rows], np.uint8)


def format_rows(template, rows=ROWS):
    return "".join(template.format(id=image_id, label=label, name=CLASSES[label]) for image_id, label in rows)


def write_layout(layout, root, splits):
    """Write the `splits` of SPLIT_ROWS in one layout, and return the source."""
    archive, all_rows = {}, [(split, row) for split in splits for row in SPLIT_ROWS[split]]
    for split in splits:
        rows = SPLIT_ROWS[split]
        images, labels = create_arrays(rows)
        if layout.endswith(".parquet"):
            for shard, row in enumerate(rows):
                write_parquet(root / layout.format(split=split, shard=shard), [row])
        elif layout.endswith("/"):
            write_class_directories(root / layout.format(split=split), rows)
        elif layout == "class/split":
            for row in rows:
                write_images(root / CLASSES[row[1]] / split, [row])
        elif layout == "idx":
            write_file(
                root / f"{split}-images-idx3-ubyte", struct.pack(">4I", 0x803, 2, 8, 8) + images.tobytes()
            )
            write_file(root / f"{split}-labels-idx1-ubyte", struct.pack(">2I", 0x801, 2) + labels.tobytes())
        elif layout == "npy":
            np.save(root / f"X_{split}.npy", images)
            np.save(root / f"y_{split}.npy", labels)
        elif layout == "npz":
            archive |= {f"{split}_images": images, f"{split}_labels": labels[:, None]}
        elif layout == "kaggle":
            write_images(root / f"{split}_images", rows)
            write_file(root / f"{split}.csv", "id,label\n" + format_rows("{id},{label}\n", rows))
        elif layout == "lists":
            write_images(root / "images", rows)
            write_file(root / f"{split}.txt", format_rows("{id}.png {label}\n", rows))
        elif layout == "metadata per split":
            write_images(root / split, rows)
            write_file(
                root / split / "metadata.csv", "file_name,label\n" + format_rows("{id}.png,{name}\n", rows)
            )
        elif layout == "shared metadata":
            write_images(root / split, rows)
            for image_id, label in rows:
                record = {"file_name": f"{split}/{image_id}.png", "label": label}
                write_file(root / "metadata.jsonl", json.dumps(record) + "\n")
    if layout == "npz":
        np.savez(root / "set.npz", **archive)
        return root / "set.npz"
    if layout == "parquet column":
        return write_parquet(
            root / "all.parquet", [row for _, row in all_rows], split=[split for split, _ in all_rows]
        )
    if layout == "csv column":
        write_images(root, [row for _, row in all_rows])
        lines = [f"{image_id}.png,{label},{split.upper()}\n" for split, (image_id, label) in all_rows]
        return write_file(root / "all.csv", "file,label,Split\n" + "".join(lines))
    return root


LAYOUTS = [
    "{split}/",
    "pets/{split}/",
    "seg_{split}/seg_{split}/",
    "class/split",
    "data/{split}-0000{shard}-of-00002.parquet",
    "my_{split}_file{shard}.parquet",
    "config/{split}/000{shard}.parquet",
    "parquet column",
    "idx",
    "npy",
    "npz",
    "kaggle",
    "lists",
    "metadata per split",
    "shared metadata",
    "csv column",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_exactly_its_own_images(layout, tmp_path):
    source = write_layout(layout, tmp_path, ["train", "val", "test"])
    assert load_rows(source) == SPLIT_ROWS["train"]
    assert load_rows(source, split="test") == SPLIT_ROWS["test"]
    assert load_rows(f"{source}:validation", split="test") == SPLIT_ROWS["val"]
    assert load_rows(f"{source}:val") == SPLIT_ROWS["val"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_validation_serves_where_there_is_no_test_split(layout, tmp_path):
    assert load_rows(write_layout(layout, tmp_path, ["train", "val"]), split="test") == SPLIT_ROWS["val"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("present", "missing"), [("train", "test"), ("test", "train")])
def test_missing_split_is_not_replaced(present, missing, layout, tmp_path):
    source = write_layout(layout, tmp_path, [present])
    assert load_rows(source) == SPLIT_ROWS[present]
    with pytest.raises(feint.InputError, match=f"no {missing} split"):
        load_rows(source, split=missing)


@pytest.mark.parametrize("storage", ["directories", "parquet"])
def test_unlabeled_test_split_must_be_named_beside_labeled_validation(storage, tmp_path):
    if storage == "parquet":
        write_parquet(tmp_path / "validation.parquet")
        write_parquet(tmp_path / "test.parquet", [(30, -1)])
    else:
        write_class_directories(tmp_path / "validation")
        write_images(tmp_path / "test", [(30, None)])
    with pytest.warns(UserWarning, match="no labels"):
        assert load_rows(tmp_path, split="test") == ROWS
    assert load_rows(f"{tmp_path}:test") == [(30, None)]


def test_split_suffix_is_refused_on_a_source_without_splits(tmp_path):
    write_class_directories(tmp_path / "train")
    assert load_rows(tmp_path / "train", split="test") == ROWS
    assert load_rows(f"{tmp_path / 'train'}:train") == ROWS
    with pytest.raises(feint.InputError, match="not divided into splits"):
        load_rows(f"{tmp_path / 'train'}:test")


@pytest.mark.parametrize("other", ["trainval", "cat"])
def test_test_split_is_not_the_default_beside_other_images(other, tmp_path):
    write_class_directories(tmp_path / "test")
    write_images(tmp_path / other, [(9, None)])
    with pytest.raises(feint.InputError, match=f"no train split.*:{other}"):
        load_rows(tmp_path)


def test_split_directories_with_unlike_names(tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path / "test1", [(9, None)])
    assert load_rows(tmp_path, split="test") == [(9, None)]


@pytest.mark.parametrize("name", ["unlabeled", "unlabelled"])
def test_sole_directory_of_unlabeled_images_is_not_a_class(name, tmp_path):
    write_images(tmp_path / name, [(9, None)])
    assert load_rows(tmp_path) == [(9, None)]


def test_sole_wordnet_directory_is_a_class_and_not_a_wrapper(tmp_path):
    write_images(tmp_path / "n02121808" / "n02121808", [(9, None)])
    assert load_rows(tmp_path / "n02121808", ["daisy", "domestic cat"]) == [(9, 1)]


def test_result_directory_is_not_a_split(tmp_path):
    write_class_directories(tmp_path)
    write_images(tmp_path / "eval", [(9, None)])
    write_file(tmp_path / "eval" / RESULT_FILE, json.dumps({"kind": "universal", "files": ["9.png"]}))
    (tmp_path / "eval" / "earlier").mkdir()
    assert load_rows(tmp_path, split="test") == ROWS


def test_split_directories_beside_other_entries(tmp_path):
    write_layout("{split}/", tmp_path, ["train", "test"])
    write_images(tmp_path / "extra")
    write_images(tmp_path)
    assert load_rows(tmp_path, split="test") == SPLIT_ROWS["test"]


@pytest.mark.parametrize(
    "classes", [["train", "cat", "dog"], ["bullet train", "test tube", "dog"], ["train", "test", "valid"]]
)
def test_classes_with_split_keywords_are_classes(classes, tmp_path):
    write_class_directories(tmp_path, classes=classes)
    assert load_rows(tmp_path, classes, split="test") == ROWS


def test_two_candidates_for_one_split_are_not_merged(tmp_path):
    write_parquet(tmp_path / "test_easy-00000-of-00001.parquet")
    write_parquet(tmp_path / "test_hard-00000-of-00001.parquet", [(9, 0)])
    with pytest.raises(feint.InputError, match=":test_easy, :test_hard"):
        load_rows(tmp_path, split="test")
    assert load_rows(f"{tmp_path}:test_hard") == [(9, 0)]


def test_files_of_class_directories_are_not_skipped(tmp_path):
    write_class_directories(tmp_path, ROWS[:2])
    write_file(tmp_path / "dog" / "Thumbs.db", "")
    assert load_rows(tmp_path) == ROWS[:2]
    write_file(tmp_path / "cat" / "scan.npy", "")
    with pytest.raises(feint.InputError, match=r"scan.npy"):
        load_rows(tmp_path)
    write_images(tmp_path, [(9, None)])
    with pytest.raises(feint.InputError, match=r"9.png is in none"):
        load_rows(tmp_path)


@pytest.mark.parametrize(
    ("classes", "count", "expected"),
    [(None, 1000, [1, 985]), ("imagenet", 1001, [2, 986]), ("reversed", 1000, [998, 14]), ("two", 2, [1, 0])],
)
def test_wordnet_ids_follow_the_models_classes(classes, count, expected, cat, tmp_path):
    for name in ("n01443537", "n11939491"):
        (tmp_path / name).mkdir()
        cat.save(tmp_path / name / "a.jpg")
    imagenet = list(ImageNetInfo().label_descriptions())
    names = {"imagenet": imagenet, "reversed": imagenet[::-1], "two": ["Daisy", "goldfish"]}.get(classes)
    model = feint.Classifier(
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, count)), classes=names
    )
    assert feint.load_data(tmp_path, model).labels.tolist() == expected


@pytest.mark.parametrize(
    ("name", "header", "template"),
    [
        ("a.csv", "file,label\n", "{id}.png,{name}\n"),
        ("a.csv", "\ufeff\nFile ; LABEL\r\n", "{id}.png ; {name}\r\n;\r\n"),
        ("a.csv", "sep=|\nImage Path|target\n", ".\\{id}.PNG|{label}.0\n"),
        ("a.csv", "Images\nBy Ann, 3 May, final\n\nid;category\n", "{id};{name}\n"),
        ("a.csv", ",image_id,class_name\n", "7,{id},{name}\n"),
        ("a.csv", "id,scan,label,target\n", "9,{id}.png,{label},0\n"),
        ("a.csv", "id,mask,label\n", "{id},1.png,{label}\n"),
        ("a.csv", "", "{id}.png,{label}\n"),
        ("a.csv", "", "file,label\n{id}.png,{label}\n"),
        ("a.csv", "file,label,mask\n", "{id}.png,{label}," + "1 " * 70_000 + "\n"),
        ("a.tsv", "file\tnote\tlabel\n", "{id}.png\ta, b, c, d\t{name}\n"),
        ("a.txt", "", "{id}.png  {label}\n"),
        ("a.txt", "", "{id}\t{name}\n"),
        ("a.txt", "file,label\n", "{id}.png,{label}\n"),
    ],
    ids=lambda value: value[:20],
)
def test_table_dialects(name, header, template, tmp_path):
    write_images(tmp_path)
    assert load_rows(write_file(tmp_path / name, header + format_rows(template))) == ROWS


def test_file_names_with_spaces_and_decomposed_accents(tmp_path):
    write_file(tmp_path / "é b.png", encode_image(1))
    assert load_rows(write_file(tmp_path / "a.txt", unicodedata.normalize("NFD", "é b.png 2"))) == [(1, 2)]


@pytest.mark.parametrize("source", ["", "labels.csv"])
def test_repeated_row_counts_once(source, tmp_path):
    write_images(tmp_path)
    write_file(tmp_path / "labels.csv", "file,label\n" + format_rows("{id}.png,{name}\n", ROWS + ROWS[:1]))
    assert load_rows(tmp_path / source) == ROWS


def test_repeated_row_does_not_hide_an_unlisted_image(tmp_path):
    write_images(tmp_path)
    write_file(tmp_path / "labels.CSV", "file,label\n1.png,0\n1.png,0\n2.png,1\n")
    with pytest.raises(feint.InputError, match=r"3.png, have no row"):
        load_rows(tmp_path)


def test_one_hot_columns_map_by_their_headers(tmp_path):
    write_images(tmp_path)
    text = "image,age,dog,cat,toaster\n1,30,1.0,0.0,0.0\n2,41,0,0,1\n3,52,0,1,0\n"
    assert load_rows(write_file(tmp_path / "a.csv", text)) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n", "no data rows"),
        ("file,label\n1.png,0\n\nmissing.png,1\n", "Line 4 .* no such file.*--image-directory"),
        ("file,label\n" + "a" * 300 + ",0\n", "Line 2 .* no such file"),
        ("file,label\n1.png,0\n2.png,\n", "Line 3 .* no label"),
        ("file,label\n1.png,tabby, tabby cat\n", "more cells"),
        ('file,label,note\n1.png,0,"open\n2.png,1,\n', "Line 2 .* quotes"),
        ("file,label\n1.png,0\n./1,1\n", "Lines 2 and 3"),
        ("file,label,label\n1.png,0,1\n", "several label columns"),
        ("file,kind\n1.png,dog\n", "--label-column.*'kind'"),
        ("file,name\n1.png,dog\n", "--label-column.*'name'"),
        ("file,category,target\n1.png,0,1\n", "several label columns"),
        ("left,right,label\n1.png,2.png,0\n", "--file-column.*'left', 'right'"),
        ("file,cat,dog\n1.png,1,0\n2.png,1,1\n", "Line 3 .*Multi-label"),
        ("file,label,split\n1.png,0,train\n2.png,1,\n", "no split"),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_table_is_refused(text, message, tmp_path):
    write_images(tmp_path)
    with pytest.raises(feint.InputError, match=message):
        load_rows(write_file(tmp_path / "a.csv", text))


def test_options_settle_the_columns_and_the_image_directory(tmp_path):
    write_images(tmp_path / "raw")
    write_images(tmp_path / "resized")
    table = write_file(tmp_path / "a.csv", "key,label,kind\n" + format_rows("{id},0,{name}\n"))
    options = {"file_column": "key", "label_column": "kind"}
    with pytest.raises(feint.InputError, match=r"both .*--image-directory"):
        load_rows(table, **options)
    options["image_directory"] = tmp_path / "raw"
    assert load_rows(table, **options) == ROWS
    assert load_rows(table, **options | {"label_column": ""}) == [(1, None), (2, None), (3, None)]


def test_table_reads_the_directory_of_its_own_split(tmp_path):
    write_file(tmp_path / "train" / "0.png", encode_image(10))
    write_file(tmp_path / "valid" / "0.png", encode_image(20))
    assert load_rows(write_file(tmp_path / "val.csv", "file,label\n0.png,1\n")) == [(20, 1)]


def test_metadata_labels_every_image_of_its_directory(tmp_path):
    write_images(tmp_path)
    write_file(tmp_path / "metadata.csv", "file_name,label\n" + format_rows("{id}.png,{name}\n"))
    assert load_rows(tmp_path) == ROWS
    write_images(tmp_path, [(9, None)])
    with pytest.raises(feint.InputError, match=r"9.png, have no row"):
        load_rows(tmp_path)


def test_metadata_in_subdirectories(tmp_path):
    for name, rows in {"part1": ROWS[:1], "part2": ROWS[1:]}.items():
        write_images(tmp_path / name, rows)
        write_file(
            tmp_path / name / "metadata.csv", "file_name,label\n" + format_rows("{id}.png,{name}\n", rows)
        )
    assert load_rows(tmp_path) == ROWS


def test_split_flag_column_and_split_array(tmp_path):
    write_images(tmp_path)
    table = write_file(tmp_path / "a.csv", "path,label,is_valid\n1.png,2,False\n2.png,0,True\n3.png,1,True\n")
    images, labels = create_arrays()
    np.savez(tmp_path / "a.npz", images=images, labels=labels, split=["train", "test", "test"])
    assert load_rows(table, split="test") == ROWS[1:]
    assert load_rows(tmp_path / "a.npz", split="test") == ROWS[1:]


def test_npy_file_takes_the_labels_beside_it(tmp_path):
    images, labels = create_arrays()
    np.save(tmp_path / "fog.npy", images)
    assert feint.load_data(tmp_path / "fog.npy").labels is None
    np.save(tmp_path / "labels.npy", labels)
    assert load_rows(tmp_path / "fog.npy") == ROWS


def test_npz_with_other_array_names_needs_options(tmp_path):
    np.savez(tmp_path / "a.npz", *create_arrays())
    with pytest.raises(feint.InputError, match="--file-column"):
        load_rows(tmp_path / "a.npz")
    with pytest.raises(feint.InputError, match=r"--label-column.*arr_1"):
        load_rows(tmp_path / "a.npz", file_column="arr_0")
    assert load_rows(tmp_path / "a.npz", file_column="arr_0", label_column="arr_1") == ROWS


def test_npz_labels_with_an_unpaired_name_are_not_ignored(tmp_path):
    images, labels = create_arrays()
    np.savez(tmp_path / "a.npz", x_test=images, labels=labels)
    with pytest.raises(feint.InputError, match=r"--label-column.*'labels'"):
        load_rows(tmp_path / "a.npz")


def test_unknown_file_type_lists_the_supported_types(tmp_path):
    with pytest.raises(feint.InputError, match=r"\.csv.*\.parquet.*\.npz"):
        feint.load_data(write_file(tmp_path / "a.xlsx", "PK"))


def test_downloaded_labels_follow_the_models_classes(monkeypatch):
    images, labels = create_arrays([(1, 0), (2, 2), (3, 1)])
    dataset = SimpleNamespace(data=images[:, None], targets=labels.tolist(), classes=CLASSES[::-1])
    monkeypatch.setattr("torchvision.datasets.CIFAR10", lambda *_, **__: dataset)
    assert load_rows("cifar10") == ROWS
    with pytest.raises(feint.InputError, match="no validation split"):
        load_rows("cifar10:validation")


def test_parquet_shards_map_by_their_own_class_names(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [(1, 1)], ["cat", "dog"])
    write_parquet(tmp_path / "train-1.parquet", [(2, 0), (3, 1)], ["toaster", "cat"])
    assert load_rows(tmp_path) == ROWS


@pytest.mark.parametrize(
    "labels", [["dog", "toaster", "cat"], [[2], [0], [1]], np.eye(3)[[2, 0, 1]].tolist()]
)
def test_parquet_label_types(labels, tmp_path):
    assert load_rows(write_parquet(tmp_path / "a.parquet", classes=None, label=labels)) == ROWS


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, -1, 1], "1 of 3 rows"), ([0, None, 1], "1 of 3 rows"), ([[0, 1], [1, 0], [0, 1]], "multi-label")],
)
def test_ambiguous_parquet_labels_are_refused(labels, message, tmp_path):
    with pytest.raises(feint.InputError, match=message):
        load_rows(write_parquet(tmp_path / "a.parquet", label=labels))


def test_parquet_with_several_configurations_is_refused(tmp_path):
    write_parquet(tmp_path / "full" / "train-0.parquet")
    write_parquet(tmp_path / "small" / "train-0.parquet")
    with pytest.raises(feint.InputError, match=r"several configurations.*full.*small"):
        load_rows(tmp_path)


@pytest.mark.parametrize("is_struct", [True, False])
def test_parquet_with_paths_instead_of_bytes(is_struct, tmp_path):
    write_images(tmp_path)
    names = [f"{image_id}.png" for image_id, _ in ROWS]
    cells = [{"bytes": None, "path": name} for name in names] if is_struct else names
    assert load_rows(write_parquet(tmp_path / "a.parquet", image=cells)) == ROWS


def test_parquet_cells_are_decoded_as_files_are(tmp_path):
    frames, animation, annotated = (
        [Image.new("L", (8, 8), level) for level in (1, 2)],
        io.BytesIO(),
        io.BytesIO(),
    )
    frames[0].save(animation, "GIF", save_all=True, append_images=frames[1:])
    frames[0].save(annotated, "PNG", icc_profile=bytes(2 << 20))
    assert load_rows(write_parquet(tmp_path / "a.parquet", [(1, 2)], image=[annotated.getvalue()])) == [
        (1, 2)
    ]
    with pytest.raises(feint.InputError, match=r"row 0 of .*a\.parquet has several frames"):
        load_rows(write_parquet(tmp_path / "a.parquet", [(1, 2)], image=[animation.getvalue()]))
