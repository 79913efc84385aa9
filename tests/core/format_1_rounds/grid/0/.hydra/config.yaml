x: 3
seed: 0
data: ${oc.env:DATA,none}
