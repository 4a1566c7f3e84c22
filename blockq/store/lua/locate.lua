-- Whether each request still exists, and whether anybody is there to work on it.
local exists = {}
for index = 1, number() do
  local id, out = arg(), key()
  exists[index] = (finished(out) or known(id, out)) and 1 or 0  -- `finished` also clears junk
end
local oldest = math.huge
for _, inbox in ipairs(INBOX) do
  local head = call('XRANGE', inbox, '-', '+', 'COUNT', '1')[1]
  if head then oldest = math.min(oldest, tonumber(string.match(head[1], '^%d+'))) end
end
local now = now_ms()
return {exists, now, math.min(oldest, now + 1), live(K.workers), live(K.aggregators)}
