local now = now_ms()
local reply = {missing = {}, now_ms = now, oldest_unsealed_ms = now + 1}
for _, id in ipairs(ids) do
  if not (finished(id) or known(id)) then table.insert(reply.missing, id) end  -- `finished` clears junk
end
for _, inbox in ipairs(INBOX) do
  local head = call('XRANGE', inbox, '-', '+', 'COUNT', '1')[1]
  if head then reply.oldest_unsealed_ms = math.min(reply.oldest_unsealed_ms, tonumber(string.match(head[1], '^%d+'))) end
end
reply.workers, reply.aggregators = live(K.workers), live(K.aggregators)
reply.all_taken = call('ZCARD', K.lanes) + unsealed() == 0
reply.partition = PARTITION
-- The partitions that these wait in. With no ids, those that anything may wait in.
local busy = call('HKEYS', K.model_requests)
if busy[1] and ids[1] then
  reply.waited_in = {}
  for _, id in ipairs(ids) do reply.waited_in[#reply.waited_in + 1] = (load_record(id) or {}).partition end
elseif busy[1] then
  reply.waited_in = {DEFAULT, unpack(busy)}
end
return reply
