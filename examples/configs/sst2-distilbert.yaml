# A trained sentiment checkpoint. The data's labels are matched to its NEGATIVE and POSITIVE.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: classification
clients:
  shop: {path: reviews.csv, sensitive: {columns: [customer]}}
batch_size: 4
rounds: 1
