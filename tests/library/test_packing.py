"""A state with its photos beside it comes back as it was."""

import base64
import copy
import hashlib
import json
from collections import OrderedDict
from datetime import date

import pytest
from pictures import file_of, noise, url_of

from _state_persistence import saved_tree
from _state_persistence.packing import PackedJson, Packer, photos_of
from _state_persistence.saved_tree import packed, parse, serialize, unpacked
from state_persistence import StateError

FILE = file_of(noise((64, 64)), "JPEG")
PHOTO = base64.b64encode(FILE).decode()
HASH = hashlib.sha256(FILE).hexdigest()


def pack(document):
    return serialize(document, fast=False, packer=Packer())


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_photo_is_beside_the_bytes_once_for_all_its_places(format):
    file = file_of(noise((64, 64)), format)
    text = base64.b64encode(file).decode()
    document = {"a": [{"data": text}, text], "url": url_of(file, format.lower())}
    data = pack(document)
    assert len(data) < 500 and data.photos == {hashlib.sha256(file).hexdigest(): text}
    assert parse(data).json == document


def test_the_places_of_a_photo_share_one_string():
    state = parse(pack({"a": PHOTO, "b": [PHOTO]})).json
    assert state["a"] is state["b"][0]


def test_packed_bytes_are_still_json():
    assert json.loads(pack({"a": PHOTO})) == [{"photos": {HASH: [["a"]]}}, {"a": HASH}]


NO_PHOTOS = {
    "small": base64.b64encode(file_of(noise((2, 2)), "PNG")).decode(),
    "no image": base64.b64encode(bytes(2000)).decode(),
    "line breaks": base64.encodebytes(FILE).decode(),
    "cut short": PHOTO[:1501],
    "stray bits": PHOTO[:1500] + "QR==",
    "words behind": PHOTO + " é",
}


@pytest.mark.parametrize("text", NO_PHOTOS.values(), ids=NO_PHOTOS)
def test_a_state_with_no_photo_is_stored_as_its_snapshot(text):
    assert pack({"a": text}) == serialize({"a": text}, fast=False)


def test_a_text_that_looks_like_a_reference_comes_back_as_it_was():
    stored = pack({"a": PHOTO})
    lookalikes = [HASH, f"data:image/jpeg;base64,{HASH}", stored.decode(), json.loads(stored)]
    document = {"photos": {HASH: [["said", 0]]}, "said": lookalikes, "a": PHOTO}
    assert parse(pack(document)).json == document


def test_an_agents_own_dict_is_left_unchanged():
    shared = [PHOTO]
    document = {"a": shared, "b": OrderedDict(c=shared)}
    before = copy.deepcopy(document)
    assert parse(pack(document)).json == document == before


def test_a_photo_that_the_earlier_state_has_is_not_hashed_again(monkeypatch):
    packer = Packer(earlier=pack({"a": PHOTO}))
    monkeypatch.delattr(hashlib, "sha256")
    assert photos_of(serialize({"b": PHOTO}, fast=False, packer=packer)) == {HASH: PHOTO}


def test_a_place_that_was_changed_by_hand_is_refused():
    data = pack({"a": ["Look.", PHOTO]})
    with pytest.raises(StateError, match="a photo is not in its place"):
        parse(PackedJson(data.replace(b'"Look.",', b'"Look.","Here.",'), data.photos))


@pytest.mark.parametrize("other", ["é", "\ud83d", float("inf"), 10**30], ids=ascii)
def test_a_bare_state_is_the_same_after_it_was_packed_and_unpacked(other):
    state = {"a": PHOTO, "other": other}
    assert json.loads(unpacked(packed(json.dumps(state).encode()))) == state


def test_the_limit_counts_each_photo_in_each_of_its_places(monkeypatch):
    document = {"a": [PHOTO, PHOTO], "url": url_of(FILE, "jpeg")}
    size = len(unpacked(pack(document)))
    monkeypatch.setattr(saved_tree, "MAX_BYTES", size)
    pack(document)
    monkeypatch.setattr(saved_tree, "MAX_BYTES", size - 1)
    with pytest.raises(StateError, match=f"has {size:,} bytes"):
        pack(document)


WOULD_CHANGE = {
    "a tuple": (1,),
    "a tuple with a photo": (PHOTO,),
    "a number as a key": {1: PHOTO},
    "a set": {1},
    "a date": date(2026, 1, 1),
    "bytes": b"a",
    "a NaN": float("nan"),
    "two halves of an emoji": "\ud83d" + "\ude00",
}


@pytest.mark.parametrize("value", WOULD_CHANGE.values(), ids=WOULD_CHANGE)
def test_a_value_that_would_not_come_back_is_refused(value):
    with pytest.raises((ValueError, TypeError)):
        pack({"type": "TeamState", "deep": [{"value": value}], "a": PHOTO})


def test_a_state_of_plain_values_is_not_read_back(monkeypatch):
    monkeypatch.delattr(json, "loads")
    state = {"type": "TeamState", "all": [None, True, 1, 0.5, "é", {}]}
    assert serialize(state, fast=False).endswith('[null,true,1,0.5,"é",{}]}'.encode())
