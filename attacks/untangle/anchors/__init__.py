"""Reading records off the first layer's attention, through the tokens that occur only once.

The gradient of such a token's query is a known function of its own record, and of no other. So a batch falls
apart into one small problem for each record, however large it is.
"""
