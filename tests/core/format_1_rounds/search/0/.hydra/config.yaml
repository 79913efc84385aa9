x: 2.195254015709299
seed: 0
data: ${oc.env:DATA,none}
