# A trained NER checkpoint, with its head and its CoNLL labels kept.
model: dslim/bert-base-NER
clients:
  legal: builtin:legal
# Types that map to null are not trained on, and still count as sensitive.
label_map:
  home_address: LOC
  criminal_charges: MISC
  gender: null
  date_of_birth: null
  id_number: null
batch_size: 4
rounds: 1
