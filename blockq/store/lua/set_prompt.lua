-- Give a name a text, or with no digest remove it. Replies whether the name existed.
-- A text is kept while anything uses it: a name, a sealed request, or a change. A change notes
-- where each inbox ended, so that the entries up to there still get the old text.
local name, digest, text = arg(), arg(), arg()
local old = call('HGET', K.prompts, name)
if old == digest then return 1 end
if digest == '' then
  call('HDEL', K.prompts, name)
else
  call('HSET', K.prompt_texts, digest, text)
  call('HINCRBY', K.prompt_uses, digest, '1')
  call('HSET', K.prompts, name, digest)
end
if not old then return 0 end
local change, waiting = {}, false
for priority, inbox in ipairs(INBOX) do
  local last = call('XREVRANGE', inbox, '+', '-', 'COUNT', '1')[1]
  change[priority] = last and last[1] or '0-0'
  waiting = waiting or last ~= nil
end
if waiting then
  call('RPUSH', K.prompt_changes, table.concat(change, ' ') .. ' ' .. old .. ' ' .. name)
else
  release_prompt(old)
end
return 1
