"""Common given names of many countries, in lower case and without accents.

Names that are also everyday words or places, such as Mark, May and Victoria, are left out.
"""

_NAMES = """
aaron abdul abigail adam adrian agnieszka ahmad ahmed aisha akira alan albert alberto alejandro
alessandro alex alexander alexandra alexei ali alice alicia amanda amelia amir amit amy ana andre
andrea andreas andrew andrzej angela anil anita ann anna anne anthony antonio arjun arthur ashley
ava ayse barbara ben benjamin beth betty bob brandon brenda brian bruce bruno camille carl carla
carlos carmen carol caroline catherine charles chen chiara chloe chris christina christine
christopher claire clara claudia connor craig cynthia dan daniel daniela dave david deborah deepak
denise dennis diana diane diego dmitri donald donna dorothy douglas eduardo edward elena eli elif
elijah elizabeth ella ellen emily emma eric erik erin ethan eva eve evelyn farah fatima fatma felix
fernando fiona francesca francesco francisco francois fred gabriel gabriela gary george giovanni
giulia giuseppe greg gregory hana hannah hans harold harry hassan heather heidi helen helga henry
hiroshi hugo hussein ian ibrahim igor ines ingrid irene irina isaac isabel isabella ivan jack jacob
jacqueline jacques james jamie jane janet jason javier jean jeff jeffrey jennifer jenny jeremy jerry
jessica jim joan joanna joao joe johan johann john jonas jonathan jorge jose joseph joshua joyce
juan judith judy julia julian julie jurgen justin karen karl katarzyna kate katherine kathleen
kathryn katie keith kelly ken kenji kenneth kevin kimberly klaus kofi kwame kyle lars larry laura
lauren lea lena leo leon liam linda lisa lorenzo louis louise luca lucas lucia lucy luis lukas luke
manuel marco marcus margaret maria mariam marie mario marta martha martin mary mateo matteo matthew
megan mehmet mei melissa mia michael michel michelle miguel mike mohamed mohammad mohammed monica
monika muhammad mustafa nadia nancy natalia natalie natasha nathan neha nicholas nicolas nicole nina
noah nora oleg olga oliver olivia omar oscar pablo pamela paolo patricia patrick paul paula pedro
peter petra philip philippe pierre piotr pooja priya rachel rafael rahul raj rajesh ralph ravi
raymond rebecca ricardo richard rita robert roberto roger ronald rosa roy ruth ryan sabine sakura
sam samantha samuel sandra sanjay sara sarah scott sean sebastian sergei sergio sharon shirley
silvia simon sofia sophia sophie stefan stephanie stephen steve steven sunil susan sven svetlana
takashi tanya tatiana teresa thomas tim timothy tina tom tomasz tony tyler uma ursula valentina
vanessa vera victor vijay vikram vincent vladimir walter wayne wei wendy william wolfgang yan
yasmin yuki yusuf zachary zainab zara zeynep zoe
"""
GIVEN_NAMES = frozenset(_NAMES.split())
