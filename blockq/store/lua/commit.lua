-- Publish one step's pieces and results, each only if its block is still this worker's, and end
-- the claims that the worker is done with. Safe to repeat. Replies with the positions refused.
write_even_when_full()
local holders, refused, accepted = {}, {}, false

for position = 0, number() - 1 do
  local id, out, claim, kind = arg(), key(), arg(), arg()
  local fingerprint, block, prefix, lane = record(id)
  if block and holders[block] == nil then holders[block] = call('HGET', K.holders, block) end
  local owned = block and holders[block] == claim
  if kind == 'piece' then
    local entry, fields = arg(), list()
    -- Redis refuses an entry id that it has, which is what makes a repeat harmless.
    if owned and failed(redis.pcall('XADD', out, entry, unpack(fields))) and not finished(out) then
      redis.pcall('XADD', out, entry, unpack(fields))
    end
  else
    local result = ending()
    if owned then
      if kind == 'dead' then call('HSET', K.dead, id, call('HGET', K.requests, id)) end
      finish(id, out, result, fingerprint, prefix, lane)
      accepted = true
    end
  end
  if not owned then refused[#refused + 1] = position end
end

for _ = 1, number() do
  local name, claim = arg(), arg()
  if call('HGET', K.holders, name) == claim then hand_back(name, claim, false) end
end

if accepted then
  count_given()
  -- A block is charged a guess when it is claimed. This settles the difference.
  for _ = 1, number() do
    local lane, tokens = arg(), arg()
    call('ZADD', SHARES[tonumber(string.sub(lane, 1, 1))], 'XX', 'INCR', tokens, string.sub(lane, 2))
  end
end
return refused
