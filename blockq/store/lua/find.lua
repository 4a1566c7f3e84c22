-- Where an unfinished request is, with its content.
local id, out = arg(), key()
local payload = call('HGET', K.requests, id)
if payload then return {'sealed', payload} end
local _, priority, entry = arrival(id)
local found = entry and call('XRANGE', INBOX[priority], entry, entry)[1]
if found then return {'arrived', found[2]} end
return {finished(out) and 'finished' or 'unknown', ''}
