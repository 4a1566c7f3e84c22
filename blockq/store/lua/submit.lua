-- Add requests to the inboxes. Replies with a word for each: 'ok', or the code of its refusal.
local default_limit, field = arg(), arg()
local room = tonumber(call('HGET', K.meta, 'max_backlog') or default_limit) - unfinished()
local replies = {}
for index = 1, number() do
  local id, fingerprint, priority, prefix, packed = arg(), arg(), number(), arg(), arg()
  local earlier = known(id, key())
  if earlier then
    replies[index] = earlier == fingerprint and 'ok' or 'id_conflict'
  elseif prefix ~= '' and call('HEXISTS', K.prompts, prefix) == 0 then
    replies[index] = 'unknown_prefix'
  elseif room <= 0 then
    replies[index] = 'queue_full'
  else
    local entry = call('XADD', INBOX[priority], '*', field, packed)
    call('HSET', K.arrivals, id, fingerprint .. ' ' .. priority .. ' ' .. entry)
    room = room - 1
    replies[index] = 'ok'
  end
end
return replies
