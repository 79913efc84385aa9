x: 2.195254015709299
seed: 101
data: ${oc.env:DATA,none}
