"""What is known of a producer's own SQL, which is called a *query* here. No I/O.

We never parse it. `commit.parsing` has PostgreSQL do that, as the body of a function that is then rolled back. The
server gives a tree, which names everything by OID, and a canonical text, which is regular enough to be cut up.

outline     what the tree says
parse       all that the server has said of one text, for one set of types
text        compares and cuts texts, and puts parameters in the place of the clock
clauses     the parts of a canonical text

`statement.query` makes a `Statement` of that, after which a query is ordered like any other write.
"""
