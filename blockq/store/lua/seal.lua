-- Move inbox entries into blocks. Whoever acknowledges an entry first owns it, so this is safe to
-- repeat and to race. Replies with the entries that must be rejected: position, then code.
write_even_when_full()
local room, size = number() - call('HLEN', K.records), arg()
local refused, position, sealed = {}, 0, 0

for _ = 1, number() do
  local block = {tries = 0, size = size, tokens = 0, cost = 0, lane = arg(), ids = {}}
  local name = string.format('%014.0f', call('HINCRBY', K.meta, 'last_block', '1'))
  local lengths = {}
  for _ = 1, number() do
    local priority, entry, id, fingerprint, prefix = number(), arg(), arg(), arg(), arg()
    local deadline, tokens, cost, payload, out = arg(), number(), number(), arg(), key()
    local _, sent_to, sent_as = arrival(id)
    local checked = sent_to == priority and sent_as == entry  -- by submit.lua
    local earlier = not checked and known(id, out)
    if earlier and earlier ~= fingerprint then
      refused[#refused + 1] = {position, 'id_conflict'}
    elseif not checked and not earlier and room <= 0 then
      refused[#refused + 1] = {position, 'queue_full'}
    elseif redis.pcall('XACK', INBOX[priority], GROUP, entry) == 1 then
      call('XDEL', INBOX[priority], entry)
      if not earlier then
        if sent_as then call('HDEL', K.arrivals, id) end
        call('HSET', K.records, id, fingerprint .. ' ' .. name .. ' ' .. prefix .. ' ' .. block.lane)
        call('HSET', K.requests, id, payload)
        if deadline ~= '' then call('ZADD', K.deadlines, deadline, id) end
        if prefix ~= '-' then call('HINCRBY', K.prompt_uses, prefix, '1') end
        block.ids[#block.ids + 1], lengths[#lengths + 1] = id, whole(tokens)
        block.tokens, block.cost, room = block.tokens + tokens, block.cost + cost, room - 1
      end
    end
    position = position + 1
  end
  if #block.ids > 0 then
    save_block(name, block)
    enqueue(name, block.lane)
    call('LPUSH', K.recent, size .. ' ' .. table.concat(lengths, ',') .. ' ' .. block.lane)
    count(backlog, block.lane, #block.ids)
    count(stats, 'sealed', #block.ids)
    count(stats, 'block_slots', tonumber(size))
    sealed = sealed + 1
  end
end

if sealed > 0 then
  count(stats, 'blocks', sealed)
  call('LTRIM', K.recent, '0', '63')
  signal('blocks', '')
end
return refused
