"""Words that say little about a text's subject, but much about its language."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.casefold().split())


_ENGLISH = _set("""
    a about am an and are as at be been being but by can could did do does for from had has have
    he her him his how i if in into is it its many me much my not of on or our s she should so t
    than that the their them there these they this those to was we were what when where which who
    whom whose why will with would you your
""")

# Question words are rare in documents, so the ranking would take them for the subject. None
# here is also an English word. Other small words are common, and so weigh little by themselves.
_ASKING = _set("""
    wer wen wem wessen wie wo wann warum wieso welche welcher welches welchen welchem viele
    qué quién quiénes cuál cuáles cuándo cuánto cuánta cuántos cuántas dónde cómo
    quel quelle quels quelles quoi combien pourquoi où quale quali quanto quanti quante perché
    quem qual quais quantos quantas onde welke hoeveel wanneer waarom câte câți când
    nedir hangi hangisi kaç kimdir nerede nasıl neden nào gì nhiêu đâu apa siapa berapa
    кто что где когда почему зачем сколько как какой какая какое какие каком какого какую каких
    каков какова каковы чем кем τι ποιος ποια ποιο ποιοι ποιες ποιον πότε πού πώς πόσο πόσα
    πόσοι πόσες ما ماذا متى أين كيف كم لماذا هل מה מי מתי איפה איך כמה למה איזה
    क्या कौन कब कहाँ कहां क्यों कैसे कितने कितना कितनी किस किसने
""")

STOP_WORDS = _ENGLISH | _ASKING
"""Words too common to search for, such as "the" and "what"."""

# What tells English from other languages in Latin letters.
ENGLISH_SIGNS = _set("""
    the and with that this from what which who how when where why does did are were have been
    they their you your it its would should there has of
""")
FOREIGN_SIGNS = _set("""
    der die das den dem des ein eine einen einem einer und ist sind nicht mit von zu auf im wird
    werden wurde sich ich wir auch bei nach aus el la los las del una un y que por para con es
    se en le les du une et est sont dans sur pour avec au aux il di che della nel sono gli da um
    uma em na het een van zijn niet voor op och att av som og er til af ett bir ve bu ile olarak
    ja oli ei ovat jest nie ze az egy yang dan untuk dengan adalah cu din pe
""")
