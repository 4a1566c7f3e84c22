write_even_when_full()
local room, refused, position, sealed = max_backlog - call('HLEN', K.records), {}, 0, 0
local fresh = {}  -- id -> fingerprint, of those that this call seals
local ids, records, payloads, entries = {}, {}, {}, {{}, {}, {}}  -- written at the end

for _, planned in ipairs(blocks) do
  local lane, lengths = lane_of(planned.priority, planned.tenant), {}
  local block = {tries = 0, size = block_size, tokens = 0, cost = 0, lane = lane, ids = {}}
  local name = string.format('%014.0f', call('HINCRBY', K.meta, 'last_block', '1'))
  for _, request in ipairs(planned.requests) do
    local id = request.id
    -- By submit.lua. An arrival goes when its entry is taken, so nobody else has had this one.
    local checked = not fresh[id] and has_arrived_at(id, request)
    local earlier = not checked and (fresh[id] or known(id))
    if earlier and not same(earlier, request.fingerprint) then
      refused[#refused + 1] = {position = position, code = 'id_conflict'}
    elseif not checked and not earlier and not has_place(planned.tenant, room, max_backlog) then
      refused[#refused + 1] = {position = position, code = 'queue_full'}
    elseif not checked and not earlier and is_over_share(planned.tenant) then
      refused[#refused + 1] = {position = position, code = 'over_share'}
    elseif checked or (leave_inbox(request, true) and not earlier) then
      local at = #ids + 1
      ids[at], fresh[id] = id, request.fingerprint
      records[2 * at - 1], records[2 * at] = id, write_record(request.fingerprint, name, request.prefix, lane)
      payloads[2 * at - 1], payloads[2 * at] = id, request.payload
      if checked then
        table.insert(entries[request.priority], request.entry)
      else
        charge(id, planned.tenant, #request.payload, KEY_BYTES / 2 + request.cost - request.tokens)
      end
      if request.deadline_ms > 0 then call('ZADD', K.deadlines, whole(request.deadline_ms), id) end
      if request.prefix ~= '' then call('HINCRBY', K.prompt_uses, request.prefix, '1') end
      block.ids[#block.ids + 1], lengths[#lengths + 1] = id, whole(request.tokens)
      block.tokens, block.cost, room = block.tokens + request.tokens, block.cost + request.cost, room - 1
    end
    if earlier and same(earlier, request.fingerprint) then drop_callers(id) end
    position = position + 1
  end
  if #block.ids > 0 then
    enqueue(name, block)
    save_starts(name, planned.first_starts, planned.last_starts)
    call('LPUSH', K.recent, write_recent(block, lengths))
    count(backlog, lane, #block.ids)
    count(stats, 'sealed', #block.ids)
    count(stats, 'block_slots', block.size)
    sealed = sealed + 1
  end
end

call_for_all(records, 'HSET', K.records)
call_for_all(payloads, 'HSET', K.requests)
call_for_all(ids, 'HDEL', K.arrivals)
for priority, inbox in ipairs(INBOX) do
  call_for_all(entries[priority], 'XACK', inbox, GROUP)
  call_for_all(entries[priority], 'XDEL', inbox)
end
if sealed > 0 then
  count(stats, 'blocks', sealed)
  call('LTRIM', K.recent, '0', '63')
  signal('blocks', '')
end
return refused
