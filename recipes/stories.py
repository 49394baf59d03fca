"""Generated word problems that cannot be solved without reading the question.

A story gives more numbers than a question needs, and is asked several questions. The kinds follow
the classroom taxonomy of Riley, Greeno and Heller (1983): change, combine and compare, with equal
groups added. All the wording is model-written, and none of it is taken from a test problem.
"""

import itertools
from collections.abc import Callable
from random import Random

from rlhf.checkers import calculate

Story = tuple[list[str], dict[str, str]]  # its facts, and each question's calculation
PEOPLE = {
    "he": "Omar Felix Hugo Ravi Tomas Kenji Leo Victor Samir Owen Pablo Ian".split(),
    "she": "Nora Priya Chloe Ines Mei Greta Ada Zara Lena Rosa Hana Tess".split(),
}
TRADES = "farmer grocer teacher florist collector tailor cook gardener librarian".split()
THINGS = [
    ["plums", "lemons", "melons", "figs", "onions", "red peppers", "green peppers"],
    ["buttons", "beads", "ribbons", "badges", "magnets", "key rings", "postcards"],
    ["muffins", "waffles", "bagels", "tarts", "plain rolls", "seeded rolls"],
    ["notebooks", "folders", "markers", "blue pens", "black pens", "paper clips"],
    ["kites", "puzzles", "comics", "toy boats", "toy planes", "tennis balls"],
    ["bags of rice", "bags of beans", "jars of honey", "jars of jam", "tins of soup"],
]
# A verb is "present/past".
GAINS = "buy/bought find/found make/made receive/received win/won get/got add/added".split()
LOSSES = "sell/sold lose/lost use/used break/broke donate/donated return/returned".split()
LOSSES += ["give away/gave away", "throw out/threw out"]
DEEDS = "pack/packed count/counted order/ordered carry/carried collect/collected".split()
MEASURED = [  # two verbs, and what they measure
    ("run/ran", "cycle/cycled", "kilometres"),
    ("swim/swam", "row/rowed", "metres"),
    ("spend/spent", "save/saved", "dollars"),
    ("earn/earned", "spend/spent", "dollars"),
    ("read/read", "write/wrote", "pages"),
    ("practise/practised", "rest/rested", "minutes"),
    ("score/scored", "lose/lost", "points"),
    ("eat/ate", "bake/baked", "pancakes"),
    ("send/sent", "receive/received", "messages"),
]
TIMES = [
    ["on Monday", "on Tuesday", "on Friday"],
    ["in the morning", "at noon", "in the evening"],
    ["last week", "yesterday", "today"],
    ["in the first round", "in the second round", "in the final"],
    ["at home", "at school", "at the club"],
]
CROWDS = [  # who, where, and the verbs for coming and going
    (["ducks", "geese", "swans"], "on the pond", "land/landed", "fly off/flew off"),
    (["adults", "pupils", "teachers"], "on the ferry", "get on/got on", "get off/got off"),
    (["guests", "singers", "dancers"], "in the hall", "come in/came in", "leave/left"),
    (["vans", "taxis", "lorries"], "in the yard", "arrive/arrived", "drive away/drove away"),
    (["sheep", "goats", "ponies"], "in the field", "join/joined", "run away/ran away"),
]
HOLDERS = "crate/crates tray/trays box/boxes sack/sacks pile/piles shelf/shelves row/rows".split()
PERIODS = "day/days week/weeks hour/hours trip/trips game/games".split()
RECEIVERS = "neighbour/neighbours cousin/cousins team/teams child/children".split()
AMOUNTS = [  # a verb for the amount, its unit, the words for more and less, and what has one
    ("weighs", "kilograms", "heavier", "lighter", ["the trunk", "the barrel", "the anchor"]),
    ("measures", "metres", "longer", "shorter", ["the rope", "the hose", "the cable"]),
    ("stands", "feet", "taller", "shorter", ["the oak", "the mast", "the tower"]),
    ("costs", "dollars", "dearer", "cheaper", ["the lamp", "the rug", "the stool"]),
]
IN_ALL = [" in all", " altogether", " in total", ""]
AT_FIRST = ["at first", "to begin with", "at the start", "initially", "before that"]


def person(rng: Random) -> tuple[str, str]:
    """A name, and the pronoun that goes with it."""
    pronoun = rng.choice(list(PEOPLE))
    name = rng.choice(PEOPLE[pronoun]) if rng.random() < 0.8 else f"the {rng.choice(TRADES)}"
    return name, pronoun


def names(rng: Random, count: int) -> list[str]:
    return rng.sample([*PEOPLE["he"], *PEOPLE["she"]], count)


def things(rng: Random, count: int) -> list[str]:
    return rng.sample(rng.choice(THINGS), count)


def numbers(rng: Random, count: int) -> list[int]:
    return rng.sample(range(2, rng.choice([12, 20, 50, 100, 100, 1000])), count)


def forms(rng: Random, words: list[str], count: int = 1) -> list[list[str]]:
    return [word.split("/") for word in rng.sample(words, count)]


def joined(rng: Random, opening: str, parts: list[str]) -> str:
    rng.shuffle(parts)
    return f"{opening} {' and '.join(parts)}"


def change(rng: Random) -> Story:
    """A stock goes up or down twice. One of the four amounts is left untold."""
    (name, they), (thing, other) = person(rng), things(rng, 2)
    start, first, second, aside = numbers(rng, 4)
    signs = rng.choice(["+", "-", "-", "+-", "-+", "-+", "--", "++"])
    verbs = [forms(rng, GAINS if sign == "+" else LOSSES)[0] for sign in signs]
    if len({tuple(verb) for verb in verbs}) < len(verbs):
        return change(rng)
    events = list(zip(signs, verbs, [first, second], strict=False))
    start += sum(n for sign, _, n in events if sign == "-")
    end = start + sum(n if sign == "+" else -n for sign, _, n in events)
    untold = rng.choice(["end", "end", "start", "event"])
    has_other = len(events) == 1 and rng.random() < 0.75

    stock = [f"{'some' if untold == 'start' else start} {thing}"]
    if has_other and (other_at_first := rng.random() < 0.6):
        stock.append(f"{aside} {other}")
    facts = [joined(rng, f"{name} had", stock)]
    for i, (sign, (_, did), n) in enumerate(events):
        amount = "some" if untold == "event" and i == 0 else n
        what = rng.choice([thing, f"more {thing}" if sign == "+" else f"of the {thing}"])
        facts.append(f"{rng.choice(['', '', 'then ', 'later '])}{they} {did} {amount} {what}")
    if has_other and not other_at_first:
        did = forms(rng, GAINS + LOSSES)[0][1]
        facts.insert(rng.randint(1, 2), f"{they} {did} {aside} {other}")
    if untold != "end":
        facts.append(
            rng.choice([f"now {they} has {end} {thing}", f"{they} has {end} {thing} left"])
        )

    who, questions = rng.choice([name, they]), {}
    moves = "".join(f" {sign} {n}" for sign, _, n in events)
    if untold == "end":
        now = rng.choice(["have now", "have left", "still have", "have in the end"])
        questions[f"how many {thing} does {who} {now}"] = f"{start}{moves}"
        if has_other and other_at_first:
            ask = f"does {who} have now"
            questions[f"how many more {thing} than {other} {ask}"] = f"{start}{moves} - {aside}"
            questions[f"how many more {other} than {thing} {ask}"] = f"{aside} - ({start}{moves})"
            ask = f"did {who} have {rng.choice(AT_FIRST)}"
            questions[f"how many more {thing} than {other} {ask}"] = f"{start} - {aside}"
    elif untold == "start":
        undone = "".join(f" {'-' if sign == '+' else '+'} {n}" for sign, _, n in events)
        questions[f"how many {thing} did {who} have {rng.choice(AT_FIRST)}"] = f"{end}{undone}"
    else:
        known = f"{start}" + "".join(f" {sign} {n}" for sign, _, n in events[1:])
        gained = f"{end} - ({known})" if len(events) > 1 else f"{end} - {known}"
        ask = f"how many {thing} did {who} {verbs[0][0]}"
        questions[ask] = gained if signs[0] == "+" else f"{known} - {end}"
    if len(events) == 2 and untold != "event":
        for (_, (do, _), a), (_, (other_do, other_did), b) in itertools.permutations(events):
            than = rng.choice([other_do, f"{they} {other_did}"])
            questions[f"how many more {thing} did {who} {do} than {than}"] = f"{a} - {b}"
        if signs[0] == signs[1]:
            both = f"{verbs[0][0]} and {verbs[1][0]}{rng.choice(IN_ALL)}"
            questions[f"how many {thing} did {who} {both}"] = f"{first} + {second}"
    return facts, questions


def crowd(rng: Random) -> Story:
    """Two kinds are in one place, and some of one kind come or go."""
    kinds, place, *verbs = rng.choice(CROWDS)
    (kind, other), (n, aside, moved), comes = rng.sample(kinds, 2), numbers(rng, 3), rng.random()
    sign, did = "+" if comes > 0.5 else "-", verbs[comes <= 0.5].split("/")[1]
    n += moved if sign == "-" else 0
    end, now = n + moved if sign == "+" else n - moved, f"are {place} now"
    untold = rng.choice(["end", "end", "start", "event"])
    there = [f"{'some' if untold == 'start' else n} {kind}", f"{aside} {other}"]
    facts = [f"{joined(rng, 'there were', there)} {place}"]
    facts.append(f"{'some' if untold == 'event' else moved} {'more ' * (sign == '+')}{kind} {did}")
    if untold == "end":
        return facts, {
            f"how many {kind} {now}": f"{n} {sign} {moved}",
            f"how many {kind} and {other} {now}": f"{n} {sign} {moved} + {aside}",
            f"how many more {kind} than {other} {now}": f"{n} {sign} {moved} - {aside}",
            f"how many more {other} than {kind} {now}": f"{aside} - ({n} {sign} {moved})",
        }
    facts.append(f"now there are {end} {kind} {place}")
    if untold == "event":
        return facts, {f"how many {kind} {did}": f"{max(n, end)} - {min(n, end)}"}
    ask = f"how many {kind} were {place} {rng.choice(AT_FIRST)}"
    return facts, {ask: f"{end} {'-' if sign == '+' else '+'} {moved}"}


def table(rng: Random) -> Story:
    """Three or four amounts that differ in who, what or when. A question picks out some."""
    name, they = person(rng)
    *verbs, unit = rng.choice(MEASURED)
    axes = {"who": names(rng, 3), "verb": verbs, "what": [unit], "when": rng.choice(TIMES)}
    if rng.random() < 0.6:
        axes |= {"verb": rng.sample(GAINS + LOSSES + DEEDS, 2), "what": things(rng, 3)}
    varied = rng.sample([axis for axis in axes if len(axes[axis]) > 1], rng.choice([1, 2, 2]))
    fixed = {"who": [name], "verb": axes["verb"][:1], "what": axes["what"][:1], "when": [""]}
    levels = [axes[a][: 4 - len(varied)] if a in varied else fixed[a] for a in axes]
    cells = list(itertools.product(*levels))
    if len(cells) == 4 and rng.random() < 0.6:
        cells.remove(rng.choice(cells))
    amounts = dict(zip(cells, numbers(rng, len(cells)), strict=True))

    facts: list[str] = []
    for i, ((who, verb, what, when), n) in enumerate(amounts.items()):
        amount = f"{n} {what} {when}".strip()
        if i and cells[i - 1][:2] == (who, verb) and rng.random() < 0.7:
            facts[-1] += f" and {amount}"
        else:
            subject = they if i and "who" not in varied else who
            facts.append(f"{subject} {verb.split('/')[1]} {amount}")

    questions = {}
    for a, b in itertools.permutations(cells, 2):
        differing = [axis for axis, x, y in zip(axes, a, b, strict=True) if x != y]
        if len(differing) > 1:
            continue
        who, do, what, when = a[0], a[1].split("/")[0], a[2], a[3]
        other = b[list(axes).index(differing[0])].split("/")[0]
        shape = {  # where the second of the two stands
            "who": f"{what} did {who} {do} {when} {{}}",
            "verb": f"{what} did {who} {do} {{}} {when}",
            "what": f"{what} {{}} did {who} {do} {when}",
            "when": f"{what} did {who} {do} {when} {{}}",
        }[differing[0]]
        word = "more" if amounts[a] > amounts[b] else "fewer"
        if word == "more" or rng.random() < 0.3:
            large, small = sorted([amounts[a], amounts[b]], reverse=True)
            questions[f"how many {word} {shape.format(f'than {other}')}"] = f"{large} - {small}"
        if cells.index(a) < cells.index(b) and rng.random() < 0.5:
            both = shape.format(f"and {other}")
            both = f"{what} did {who} and {other} {do} {when}" if differing == ["who"] else both
            questions[f"how many {both}{rng.choice(IN_ALL)}"] = f"{amounts[a]} + {amounts[b]}"
    for what in levels[2] if "when" in varied and set(varied) <= {"what", "when"} else []:
        if len(own := [str(n) for cell, n in amounts.items() if cell[2] == what]) > 1:
            do = levels[1][0].split("/")[0]
            questions[f"how many {what} did {name} {do}{rng.choice(IN_ALL)}"] = " + ".join(own)
    return facts, questions


def compare(rng: Random) -> Story:
    """One amount is told outright, and two more by how they differ from another."""
    n, *gaps = numbers(rng, 3)
    n += sum(gaps) if rng.random() < 0.7 else 0
    if rng.random() < 0.3:
        verb, unit, more, less, whose = rng.choice(AMOUNTS)
        whose = rng.sample(whose, 3)
        told, related = f"{{}} {verb} {{}} {unit}", f"{{}} is {{}} {unit} {{}} than {{}}"
        ask, ask_both = f"how many {unit} does {{}} {verb[:-1]}", ""
    else:
        [(do, did)], more, less = forms(rng, [*GAINS, *DEEDS, *["have/has"] * 6]), "more", "fewer"
        does, less = "does" if do == "have" else "did", rng.choice([less, "less"])
        if rng.random() < 0.6:
            whose, [thing] = names(rng, 3), things(rng, 1)
            told, related = f"{{}} {did} {{}} {thing}", f"{{}} {did} {{}} {{}} {thing} than {{}}"
            ask = f"how many {thing} {does} {{}} {do}"
            ask_both = f"how many {thing} did {{}} and {{}} {do} together"
        else:
            whose, name = things(rng, 3), person(rng)[0]
            told, related = (
                f"{name} {did} {{1}} {{0}}",
                f"{name} {did} {{1}} {{2}} {{0}} than {{3}}",
            )
            ask = f"how many {{}} {does} {name} {do}"
            ask_both = f"how many {{}} and {{}} {does} {name} {do}{rng.choice(IN_ALL)}"

    facts, questions = [told.format(whose[0], n)], {}
    for who, gap in zip(whose[1:], gaps, strict=True):
        if who == whose[2] and rng.random() < 0.5:
            facts.append(told.format(who, gap))
            continue
        sign, turned = rng.choice("+-"), rng.random() < 0.5  # turned: the known one is the subject
        subject, other = (whose[0], who) if turned else (who, whose[0])
        facts.append(related.format(subject, gap, more if (sign == "+") != turned else less, other))
        if calculate(amount := f"{n} {sign} {gap}") > 0:
            questions[ask.format(who)] = amount
            if ask_both and rng.random() < 0.3:
                questions[ask_both.format(whose[0], who)] = f"{n} + ({amount})"
    rng.shuffle(facts)
    return facts, questions


def parts(rng: Random) -> Story:
    """A whole, or a goal, of which a part is known."""
    (name, they), (thing, other, third) = person(rng), things(rng, 3)
    (part, rest, aside, more), [(do, did)] = numbers(rng, 4), forms(rng, GAINS[:3] + DEEDS)
    whole = part + rest
    match rng.randrange(4):
        case 0:
            wants = joined(rng, f"{name} has to {do}", [f"{whole} {thing}", f"{aside} {other}"])
            return [wants, f"so far {they} {did} {part} {thing}"], {
                f"how many more {thing} does {they} need to {do}": f"{whole} - {part}",
                f"how many more {thing} than {other} must {they} {do} in all": f"{whole} - {aside}",
            }
        case 1:
            first, second, last = rng.choice(TIMES)
            facts = [f"{name} {did} {whole + more} {thing} in all"]
            facts.append(f"{they} {did} {part} {first} and {more} {second} and the rest {last}")
            return facts, {
                f"how many {thing} did {they} {do} {last}": f"{whole + more} - {part} - {more}",
                f"how many more did {they} {do} {first} than {second}": f"{part} - {more}",
            }
        case 2:
            facts = [f"{name} {did} a total of {whole} {thing} and {other}"]
            facts.append(f"{part} of them were {thing}")
            facts.insert(rng.choice([1, 2, 2]), f"{they} also {did} {aside} {third}")
            facts[-1] = facts[-1].replace("of them were", f"of the {thing} and {other} were")
            return facts, {f"how many {other} did {they} {do}": f"{whole} - {part}"}
    first, second = names(rng, 2)
    facts = [f"{first} and {second} {did} {whole} {thing} between them"]
    facts.append(joined(rng, f"{first} {did}", [f"{part} {thing}", f"{aside} {other}"]))
    return facts, {f"how many {thing} did {second} {do}": f"{whole} - {part}"}


def groups(rng: Random) -> Story:
    """Groups × size = total, with one of the three untold, and a number beside them."""
    (name, they), (thing, other) = person(rng), things(rng, 2)
    count, size, aside = rng.sample(range(2, rng.choice([10, 20, 50])), 3)
    [(do, did)], every = forms(rng, DEEDS + GAINS[:3] + LOSSES[:1]), rng.choice(["each", "every"])
    match rng.randrange(4):  # the facts and then the questions, of count, size and total
        case 0:
            [(one, many)], unit = forms(rng, HOLDERS), thing
            told = [f"{name} has {{}} {many}", f"{every} {one} holds {{}}", f"{name} has {{}}"]
            asks = [f"how many {many} does {name} {rng.choice(['need', 'fill', 'have'])}"]
            asks += [f"how many {thing} are in each {one} if all are alike"]
            asks += [f"how many {thing} does {name} have{rng.choice(IN_ALL)}"]
        case 1:
            [(one, many)], unit = forms(rng, PERIODS), thing
            told = [f"{name} kept it up for {{}} {many}", f"{name} {did} {{}} {every} {one}"]
            told += [f"{name} {did} {{}} in all"]
            asks = [f"how many {many} did it take", f"how many {thing} did {name} {do} per {one}"]
            asks += [f"how many {thing} did {name} {do}{rng.choice(IN_ALL)}"]
        case 2:
            [(one, many)], unit = forms(rng, RECEIVERS), thing
            told = [f"{name} shared {thing} equally among {{}} {many}", f"{every} {one} got {{}}"]
            told += [f"{name} handed out {{}}"]
            asks = [f"how many {many} were there", f"how many {thing} did each {one} get"]
            asks += [f"how many {thing} did {name} hand out{rng.choice(IN_ALL)}"]
        case _:
            unit, other = "dollars", "coupons"
            told = [
                f"{name} bought {{}} {thing}",
                f"the {thing} cost {{}} each",
                f"{name} paid {{}}",
            ]
            asks = [f"how many {thing} did {name} buy", f"how much did each of the {thing} cost"]
            asks += [f"how much did {name} spend on {thing}"]

    total, untold = count * size, rng.randrange(3)
    said, used = [str(count), f"{size} {unit}", f"{total} {unit}"], [str(count), str(size), total]
    extra, twist = [], rng.random()
    if twist < 0.25 and untold < 2 and told[2].endswith("has {}"):
        said[2], used[2] = f"{total + aside} {unit}", f"({total + aside} - {aside})"
        extra = [f"{they} sets {aside} of the {thing} aside and packs the rest"]
    elif twist < 0.15 and untold != 1 and unit == thing:
        said[1] = joined(rng, "", [said[1], f"{aside} {other}"]).strip()
    elif twist < 0.3 and untold == 2:
        said[0], used[0] = f"{count} small and {aside} big", f"({count} + {aside})"
    elif twist < 0.8:
        extra = [f"{name} {rng.choice(['also has', 'owns', 'still needs'])} {aside} {other}"]
    facts = [
        fact.format(x) for i, (fact, x) in enumerate(zip(told, said, strict=True)) if i != untold
    ]
    rng.shuffle(facts)
    facts += extra
    if extra and "aside" not in extra[0]:
        rng.shuffle(facts)
    answers = [f"{used[2]} / {used[1]}", f"{used[2]} / {used[0]}", f"{used[0]} * {used[1]}"]
    return facts, {asks[untold]: answers[untold]}


KINDS: dict[Callable[[Random], Story], int] = {  # how often each is drawn
    change: 5,
    crowd: 2,
    table: 5,
    compare: 3,
    parts: 2,
    groups: 7,
}


def written(rng: Random, facts: list[str], question: str) -> str:
    sentences = [f"{fact}." for fact in facts] + [f"{question}?"]
    if rng.random() < 0.3 and not facts[-1].startswith(("then ", "later ", "now ")):
        sentences[-2:] = [f"if {facts[-1]}, {question}?"]
    text = " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
    return " ".join(text.split()).replace(" ?", "?")


def problems(count: int, seed: int) -> list[tuple[str, str]]:
    """Problems with their calculations, up to two from each story. Every result is positive."""
    rng, rows = Random(seed), list[tuple[str, str]]()
    while len(rows) < count:
        [kind] = rng.choices(list(KINDS), list(KINDS.values()))
        facts, questions = kind(rng)
        sound = [item for item in questions.items() if calculate(item[1]) > 0]
        for question, calculation in rng.sample(sound, min(2, len(sound))):
            rows.append((written(rng, facts, question), calculation))
    return rows[:count]
