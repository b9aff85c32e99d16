"""Ways to compute attention. Queries are [batch, tokens, heads, depth].

Keys and values may have fewer heads, each shared by a group of query heads.
"""
