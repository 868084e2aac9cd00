-- Deletes entries.
-- KEYS: stream, and due if they are delayed   ARGV: ids

for _, id in ipairs(ARGV) do
  call('XDEL', KEYS[1], id)
  if KEYS[2] then call('ZREM', KEYS[2], id) end
end
