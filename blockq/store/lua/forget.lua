-- Delete results, so that their ids can be used again.
for _ = FIXED + 1, #KEYS do
  local out = key()
  if finished(out) then call('DEL', out) end
end
