write_even_when_full()
local holders, refused, settled = {}, {}, {}

local function owned(id, claim)
  local record, fingerprint = load_record(id)
  if not record or record.partition ~= PARTITION then return end
  if holders[record.block] == nil then holders[record.block] = call('HGET', K.holders, record.block) end
  return holders[record.block] == claim and record, fingerprint
end

for position, piece in ipairs(pieces) do
  local out, entry = OUT[piece.id], '1-' .. whole(piece.number)
  if not owned(piece.id, piece.claim) then
    refused[#refused + 1] = position - 1
  -- Redis refuses an entry id that it has, which is what makes a repeat harmless.
  elseif failed(redis.pcall('XADD', out, entry, unpack(piece.fields))) and not finished(piece.id) then
    redis.pcall('XADD', out, entry, unpack(piece.fields))
  end
end

for _, result in ipairs(results) do
  local id = result.ending.id
  local record, fingerprint = owned(id, result.claim)
  if record then
    if result.dead then call('HSET', K.dead, id, call('HGET', K.requests, id)) end
    finish(record, fingerprint, result.ending)
    count(settled, record.lane, -result.unused_tokens)
  end
end

for _, held in ipairs(ended) do
  if call('HGET', K.holders, held.block) == held.claim then hand_back(held.block, held.claim, false) end
end

-- A block is charged a guess when it is claimed. This settles the difference.
for lane, tokens in pairs(settled) do
  local priority, tenant = split_lane(lane)
  call('ZADD', SHARES[priority], 'XX', 'INCR', whole(tokens), tenant)
end
if next(settled) then
  for _, counter in ipairs(counters) do count(stats, counter.name, counter.amount) end
end
return refused
