x: 2.4110535042865755
seed: 101
data: ${oc.env:DATA,none}
