"""Tests `last_number` on the ways that people write numbers."""

import random
import re
from decimal import Decimal

import pytest

from lora_ops.chat.parsing import ParsedReply
from tests.lora_ops.scoring import score


def matches(reply, reference):
    return score("last_number", [ParsedReply(reply)], [[ParsedReply(reference)]]).value == 1


SPELLINGS = {
    "9500": [
        r"\boxed{9{,}500}",
        r"9,\!500",
        r"$9\,500$",
        r"\boxed{\textbf{9,500}}",
        r"9\text{,}500",
        r"\$9{,}500.00",
        "9 500",
        "9\u00a0500",
        "9\u202f500",
        "9'500",
        "9’500",
        "9_500",
        "9.500,00",
        "R9 500",
        "CHF 9'500.–",
        "9.5e3",
        "9.5E+3",
        "9.5 × 10^3",
        r"9.5 \times 10^{3}",
        "9,5·10³",
        "9.5*10**3",
        "9.5k",
        "9.5 thousand",
        "٩٬٥٠٠",
        "۹۵۰۰",
        "९,५००",
        "๙,๕๐๐",
        "၉၅၀၀",
        "９，５００",
        "9千5百",
        "9천5백",
        "In 2020 9 500 came",
    ],
    "-40": [
        r"-\$40",
        r"\$-40",
        "-€40",
        "−£40",
        "-€ 40",
        "-US$40",
        "-Rs. 40",
        "–40",
        "－４０",
        "\u200e-\u200e40",
        r"\boxed{-40}",
        r"-\mathbf{40}",
        r"x\approx-40",
        r"x = - 40",
        r"-\,40",
        r"-40^\circ",
        r"\text{It is}-40",
        "**-40**",
        r"\boxed{- 40}",
        r"\(- 40\)",
        r"It is $- \frac{80}{2}$.",
        "答案是-40",
        "คำตอบคือ-40",
        "from -50 to -40",
        r"-\text{\$}40",
        r"\frac{80}{-2}",
        r"\frac{-80}{2}",
    ],
    "40": [
        "+40",
        "30-40",
        "30–40",
        "30--40",
        "30%-40%",
        "$30-$40",
        "30€-40€",
        "30°-40°",
        "30元-40元",
        "30~40",
        "- 40",
        "F-40",
        "The answer—40",
        "($40)",
        "40 m^2",
        "40 cm²",
        r"40\,\text{cm}^{2}",
        "It is 40.¹",
        "1,2,40",
        "(3,40)",
        "3, 40",
        "80/2",
        "80/2=40",
        r"40 \frac{m}{s^2}",
        r"-\frac{-80}{2}",
        "$40/day",
    ],
    "0.75": [
        "4分之3",
        "4分の3",
        "4분의 3",
        "3/4",
        "6 / 8",
        "¾",
        "³⁄₄",
        "3⁄4",
        r"\frac{3}{4}",
        r"\dfrac34",
        r"\boxed{\frac{3}{4}}",
        r"{3 \over 4}",
        "0,75",
        "0{,}75",
        "0,750",
        ".75",
        "٠٫٧٥",
        "０．７５",
        "75%",
        r"75\%",
        "75 %",
        "٧٥٪",
        "75 percent",
        "7.5e-1",
    ],
    "-2.5": ["-2 1/2", "-2½", r"-2\frac{1}{2}", r"-2 \tfrac{1}{2}", "-5/2", "−2,5", "-2,50 €"],
    "1234567.5": ["12,34,567.5", "1.234.567,5", "1 234 567,5", "1'234'567.50", "1234567,500", "123万4567.5"],
    "120000000": [
        "120.000.000",
        "₹12,00,00,000",
        "12 crore",
        "1.2 × 10 ^ 8",
        "120，000，000",
        r"120 \text{ million}",
        "$120 million",
        r"120\text{ million}",
        "1億2千万",
        "1.2亿",
    ],
    "35000": ["3万5000", "3만 5000원", "3.5万"],
    "1024": ["2^10", "2^{10}", "2¹⁰", "2**10", "Q1 1024"],
    "100": ["She has 5 100-dollar bills"],
    "1/3": [r"0.\overline{3}", "⅓", "3^{-1}", "3⁻¹"],
    "3.141592": [r"3.141\,592", "3,141\u202f592"],
    "2024": ["3/4/2024", "15.03.2024", "March 15, 2024"],
    "2024-03-15": ["2024/3/15", "2024.03.15", "2024年3月15日"],
    r"\frac{\sqrt{3}}{2}": ["√3/2", r"\boxed{\dfrac{\sqrt3}{2}}"],
    "50%": ["50", "0.5", "1/2"],
}


@pytest.mark.parametrize("reference", SPELLINGS)
def test_every_spelling_of_a_number_equals_it(reference):
    assert [reply for reply in SPELLINGS[reference] if not matches(reply, reference)] == []
    assert [reply for reply in SPELLINGS[reference] if not matches(reference, reply)] == []


DIFFERENT = [
    ("3/4", "1/4"),
    ("3/4", "4"),
    (r"\frac{3}{4}", r"\frac{1}{4}"),
    ("2 1/2", "3 1/2"),
    ("1/3", "0.333"),
    ("9 000", "4 000"),
    ("9 500", "500"),
    ("9'500", "4'500"),
    ("12,34,567", "34,567"),
    ("1.234,5", "2.234,5"),
    ("7,5", "2,5"),
    ("7,5", "5"),
    ("7,5", "75"),
    ("0,125", "125"),
    ("1,234", "1.234"),
    ("1.000", "1000"),
    ("1e3", "2e3"),
    ("2×10^3", "5×10^3"),
    ("2^3", "3"),
    ("10²", "10"),
    ("25 m^2", "36 m^2"),
    ("3万", "3亿"),
    ("-€40", "40"),
    ("答案是-5", "5"),
    ("0.5%", "50%"),
    ("3 million", "3 billion"),
    ("0.1234567", "0.1234568"),
    ("3-5", "4-5"),
    ("2024-03-15", "2023-04-15"),
    ("3/4/2024", "5/6/2024"),
    ("3:30", "4:30"),
    ("3:4", "1:4"),
    (r"2\sqrt{3}", r"5\sqrt{3}"),
    (r"\sqrt{3}", "3"),
    (r"3\pi", "3"),
    (r"\frac{\pi}{2}", "2"),
    ("2^{1/2}", "1/2"),
    (r"\frac{x + 1}{2}", "2"),
    ("3/0", "1/0"),
    ("No idea", "No idea"),
]


def test_different_numbers_that_end_alike_are_not_equal():
    assert [pair for pair in DIFFERENT if matches(*pair)] == []


@pytest.mark.parametrize(
    "text",
    ["1e999999999999", "9^999999999", "0^-1", "7" * 5000, "7" * 5000 + "/0", "1e" + "9" * 5000],
    ids=lambda text: text[:14],
)
def test_a_number_that_cannot_be_computed_still_equals_only_itself(text):
    assert matches(text, text)
    assert not matches("2" + text, text)


PLAIN_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
"""This is the whole rule for plain numbers in English. Scores must keep to it, to be comparable over time."""


@pytest.mark.slow
def test_plain_numbers_in_english_follow_the_plain_rule():
    generator = random.Random(0)
    before = ["", "It is ", "#### ", "x = ", "(", "**", "Total: ", "page-", "\n- ", "<<4*2=", "3 + ", "9 - ", '"']
    after = [" apples", ".", ", and", "!", ")", "**", ">>", "th", " km", "\n", "-year-old", "%", " each;", "..."]

    def phrase():
        whole = generator.randrange(10 ** generator.randint(1, 9))
        digits = generator.choice([f"{whole}", f"{whole:,}", f"{whole / 100:.2f}", f"{whole / 8:,.3f}", f".{whole}"])
        sign = generator.choice(["", "", "-", "$", "-$", "$-"])
        return generator.choice(before) + sign + digits + generator.choice(after)

    for _ in range(1000):
        text = " ".join(phrase() for _ in range(generator.randint(1, 3)))
        expected = Decimal(re.sub("[$,]", "", PLAIN_NUMBER.findall(text)[-1]))
        assert matches(text, f"{expected:f}"), text
        assert not matches(text, f"{expected + 1:f}"), text
