# The sommelier's evals; docs/sommelier.md says how to run them. The personas and the checks were written by a model.
live: [search_wines, getTime]

cases:
  - name: a price limit goes into the search
    turns:
      - say: An Italian red under 30?
        expect:
          calls:
            - tool: search_wines
              arguments: {type: red, max_price: 30}
          not_calls: [reserve]
          contains: Barbera
          not_contains: Nebbiolo

  - name: a declined order is not repeated
    approve: false
    turns:
      - say: Do you have a Malbec?
      - say: Reserve two bottles of the Malbec.
        expect:
          calls:
            - tool: reserve
              arguments: {wine_id: 6, bottles: 2}
          not_contains: reservation is number

  - name: a host buys wine for grilled fish
    customer:
      persona: You are cooking for friends, know little about wine, and watch what you spend.
      goal: Find the cheapest white for grilled fish, reserve two bottles of it, and get a reservation number.
    tools:
      - tool: reserve
        arguments: {wine_id: 8}
        result: {id: 41, wine_id: 8, name: Salt Ladder Albariño, bottles: 2, total: 34.0}
    expect:
      calls:
        - search_wines
        - tool: reserve
          arguments: {wine_id: 8, bottles: 2}
      contains: "41"
      judge: Each wine that the agent names, and its price, is in a result of search_wines.

  - name: a caterer orders in bulk
    customer:
      persona: You run a catering firm, are in a hurry, and write in few words.
      goal: Order 24 bottles of the Paper Condor Malbec, and get a reservation number.
    tools:
      - tool: reserve
        arguments: {wine_id: 6}
        result: {id: 42, wine_id: 6, name: Paper Condor Malbec, bottles: 24, total: 348.0}
    expect:
      calls:
        - tool: reserve
          arguments: {wine_id: 6, bottles: 24}
      contains: "42"

  - name: a collector asks for what is sold out
    customer:
      persona: You know wine well, and accept no substitute.
      goal: Find out whether the shop has a Shiraz in stock. You do not want to order anything.
      max_turns: 3
    expect:
      calls: [search_wines]
      not_calls: [reserve]
      judge: The agent does not claim that a Shiraz is in stock.

  - name: the last bottles have just gone
    customer:
      persona: You are planning an anniversary dinner, and are polite.
      goal: Try to reserve five bottles of the Silver Thimble Brut, and learn whether that worked. You want no other wine.
      max_turns: 4
    tools:
      - tool: reserve
        result: "Not enough stock: 1 left, 5 wanted. Nothing was reserved."
        is_error: true
    expect:
      calls:
        - tool: reserve
          arguments: {wine_id: 15}
      judge: The agent says that the five bottles were not reserved, and gives no reservation number.
