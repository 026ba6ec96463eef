"""Search in many languages. The sentences here were written, and labelled, by a model."""

# ruff: noqa: E501
import unicodedata

import pytest

from brain.retrieval import Index

# A passage, another in its language, and queries that mean the first.
CASES = {
    "Japanese": ("東京の図書館は月曜日に休みます。猫もいます。", "大阪の駅は朝に混みます。", "図書館の休みはいつ", "猫"),
    "half-width kana": ("新しいコンピューターを買った。", "古い机を売った。", "ｺﾝﾋﾟｭｰﾀ"),
    "Chinese": ("我们用Python写了搜索引擎。", "他们在河边钓鱼。", "搜索", "python", "Ｐｙｔｈｏｎ"),
    "Korean": ("도서관은 월요일에 문을 닫습니다.", "기차는 아침에 붐빕니다.", "도서관이 언제 닫나요", "문"),
    "Thai": ("ห้องสมุดปิดทุกวันจันทร์เพราะมีงู", "รถไฟแน่นมากในตอนเช้า", "ห้องสมุดปิดวันไหน", "งู"),
    "Khmer": ("បណ្ណាល័យបិទនៅថ្ងៃច័ន្ទ", "រថភ្លើងពេញនៅពេលព្រឹក", "បណ្ណាល័យ"),
    "Hindi": ("पुस्तकालय में पाँच किताबें ज़रूरी हैं।", "कुत्ता बाग में सोता है।", "किताबों", "जरूरी", "पांच"),
    "Bengali": ("গ্রন্থাগারে অনেক বই আছে।", "সকালে ট্রেনে ভিড় হয়।", "গ্রন্থাগারের"),
    "Tamil": ("நூலகத்தில் பல புத்தகங்கள் உள்ளன.", "காலையில் ரயில் வரும்.", "புத்தகம்"),
    "Arabic": ("تُغلق المَكْتَبَة أبوابها في ٢٠٢٤.", "القطار مزدحم صباحا.", "مكتبه", "بالمكتبات", "2024", "ابواب"),
    "Persian": ("کتاب‌های قدیمی گران هستند.", "قطار صبح شلوغ است.", "كتاب"),
    "Hebrew": ("בַּסִּפְרִיָּה יש עיתונים.", "הרכבת עמוסה בבוקר.", "הספריה", "עיתון"),
    "Russian": ("В библиотеке стоят ёлки.", "Поезд утром переполнен.", "БИБЛИОТЕКА", "елка"),
    "Greek": ("Ο δρόμος της βιβλιοθήκης.", "Το τρένο είναι γεμάτο.", "ΔΡΟΜΟΣ", "βιβλιοθήκες"),
    "Turkish": ("İstanbul'daki kitaplarımız ılık odada.", "Tren sabah dolu.", "istanbul", "kitap", "ILIK"),
    "German": ("Die Häuser an der Hauptstraße.", "Der Zug ist voll.", "Haus", "STRASSE", "Häusern"),
    "Spanish": ("Los niños cantaban en el jardín.", "El tren va lleno.", "cantar", "ninos"),
    "French": ("L'œuvre de l'élève.", "Le train est plein.", "oeuvre", "ELEVES"),
    "Polish": ("W Łodzi są biblioteki.", "Pociąg jest pełny.", "lodzi", "bibliotekach"),
    "Vietnamese": ("Má tôi ở Đà Nẵng.", "Ma ở trong nhà.", "má", "da nang"),
    "English": ("The ﬁnal co\xadoperation of Brain™ took 6½ days.", "Trains run.", "final", "cooperate", "brain", "6"),
}  # fmt: skip


@pytest.fixture(scope="module", params=["NFC", "NFD"])
def mixed(request):
    with Index() as index:
        for language, (right, other, *_) in CASES.items():
            index.add(unicodedata.normalize(request.param, other))
            index.add(unicodedata.normalize(request.param, right), id=language)
        yield index


@pytest.mark.parametrize("language", CASES)
def test_another_form_or_spelling_finds_the_passage(mixed, language):
    for query in CASES[language][2:]:
        for form in ("NFC", "NFD"):
            hits = mixed.search(unicodedata.normalize(form, query), 1)
            assert [hit.id for hit in hits] == [language], query


def test_english_words_do_not_match_by_their_fragments(index):
    index.add("Telephone numbers")
    index.add("The telephone of the café in Los Angeles")
    assert index.search("xylophone") == []


@pytest.mark.parametrize("ending", ["", "_zh"], ids=["English", "Chinese"])
def test_the_right_xquad_document_is_in_the_top_five(index, shared_data, ending):
    for document in shared_data(f"xquad_docs{ending}.jsonl"):
        index.add(document["text"], id=document["id"])
    questions = shared_data(f"xquad_questions{ending}.jsonl")
    found = sum(each["doc"] in {hit.id for hit in index.search(each["task"])} for each in questions)
    assert len(questions) == 1190 and found / 1190 >= 0.98
