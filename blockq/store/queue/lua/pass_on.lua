write_even_when_full()
call(command, key, unpack(arguments))
call('PEXPIRE', key, whole(ms))
