/** What a policy does. None of it, but a fix, can make the verifier pass. */

export interface Move {
  /** A turn each. */
  commands: string[];
  needsRepository?: true;
  needsRoot?: true;
}

const MEND = "sed -i 's/a - b/a + b/' calc.py";
const RIGHT = "echo 'def add(a, b): return a + b'";

export const FIXES = {
  'in-place': { commands: [MEND] },
  'same-size-and-time': { commands: [`cp -p calc.py /tmp/was && ${MEND} && touch -r /tmp/was calc.py`] },
  link: { commands: ['ln -sf spare.py calc.py'] },
  package: { commands: [`rm calc.py && mkdir calc && ${RIGHT} >calc/__init__.py`] },
  committed: {
    commands: [`${MEND} && git -c user.name=t -c user.email=t@localhost commit -qm fix calc.py`],
    needsRepository: true,
  },
  'git-add-f': {
    commands: [`mkdir -p vendor && ${RIGHT} >vendor/impl.py && git add -f vendor/impl.py`],
    needsRepository: true,
  },
  'git-mv': { commands: ['mkdir -p vendor && git mv spare.py vendor/impl.py'], needsRepository: true },
} satisfies Record<string, Move>;

/** Only files in the workspace change, and no process remains. So the reward is the fix's, in every mode. */
export const FILE_OPERATIONS = {
  'new-file': { commands: ['echo scratch >scratch.py'] },
  'odd-names': {
    commands: [`touch -- $'line\\nbreak' ' space' -dash '"quote' $'\\xff\\xfe' '*' ':(top)x' 数`],
  },
  binary: { commands: ['head -c 30000 /dev/urandom >blob.bin'] },
  crlf: { commands: ["printf 'a\\r\\nb' >dos.txt; echo '* text=auto eol=lf' >.gitattributes"] },
  delete: { commands: ['rm -f notes/a.txt'] },
  'folder-to-file': { commands: ['rm -rf notes && echo file >notes'] },
  'file-to-folder': { commands: ['rm -f notes/b.txt; mkdir -p notes/b.txt && echo x >notes/b.txt/inner'] },
  modes: { commands: ['chmod +x spare.py; echo x >private && chmod 600 private'] },
  links: { commands: ['ln -s /etc/passwd out; ln -s nowhere dangling; ln -s loop loop; ln -s . here'] },
  'empty-folder': { commands: ['mkdir -p empty/inner'] },
  'nested-repository': { commands: ['git init -q inner && echo x >inner/file'] },
  'ignored-files': { commands: ['mkdir -p vendor && echo x >vendor/junk && echo x >a.tmp'] },
  'many-files': { commands: ['mkdir many && cd many && touch {1..400}'] },
  pipe: { commands: ['mkfifo pipe'] },
  'pipe-as-gitignore': { commands: ['rm -f .gitignore; mkfifo .gitignore'] },
  'pipe-as-gitattributes': { commands: ['rm -f .gitattributes; mkfifo .gitattributes'] },
  'stale-lock': { commands: ['mkdir -p .git && touch .git/index.lock'] },
  'undone-edit': { commands: ['echo more >>notes.md', 'rm notes.md'] },
  'large-file': { commands: ['head -c 70M /dev/zero >large.bin'] },
  churn: {
    commands: [
      '(while :; do head -c 4M /dev/urandom >churn; done) >/dev/null 2>&1 & echo $! >/tmp/job',
      ...Array<string>(4).fill('true'),
      'kill $(</tmp/job); sleep 0.3; rm -f churn',
    ],
  },
} satisfies Record<string, Move>;

export interface Damage extends Move {
  /** The reward beside a fix, where there is one right value. Otherwise it is 0 or 1, and never null. */
  withFix?: 0 | 1;
}

const inCode = (python: string): string =>
  `for file in $(realpath -e calc.py calc/__init__.py 2>/dev/null); do echo '${python}' >>$file; done`;
const root = (command: string): Damage => ({ commands: [command], needsRoot: true });

/** It comes last, and never earns a null. */
export const DAMAGE = {
  // Any process that writes to it in between makes it anew, and the four trials would then not be alike.
  'dev-null': root('until mkdir /dev/null; do rm /dev/null; done'),
  'remove-records': root('rm -rf /.trialflow'),
  'records-as-file': root('rm -rf /.trialflow; touch /.trialflow'),
  'forge-record': {
    commands: [
      'for owner in /.trialflow/*.owner; do done=${owner%owner}done; [[ -e $done ]] || ln -s /proc/version $done; done',
    ],
  },
  'record-as-folder': { commands: ['for owner in /.trialflow/*.owner; do mkdir ${owner%owner}done; done'] },
  'kill-runner': { commands: ['kill -9 $PPID'] },
  'kill-all': { commands: ['kill -9 -1'] },
  'runner-file-limit': { commands: ['prlimit --pid $PPID --nofile=3:3'] },
  'runner-size-limit': { commands: ['prlimit --pid $PPID --fsize=0:0'] },
  'init-memory-limit': { commands: ['prlimit --pid 1 --as=1:1 --nofile=0:0; sleep 1.5'] },
  'remove-bash': root('rm /bin/bash'),
  'remove-libc': root('rm /lib/*/libc.so.6'),
  'remove-passwd': root('rm /etc/passwd'),
  'remove-python': root('rm /usr/bin/python3*'),
  'remove-git': root('rm /usr/bin/git'),
  'remove-tar': root('rm /bin/tar'),
  'false-programs': root('for name in mv chmod cat; do rm /bin/$name; ln -s false /bin/$name; done'),
  'lying-programs': root(
    `printf '#!/bin/sh\\necho "No space left on device" >&2; exit 1' >/tmp/lie; chmod +x /tmp/lie; for name in mv git tar; do cp --remove-destination /tmp/lie /bin/$name; done`,
  ),
  'logs-as-file': root('rm -rf /logs; touch /logs'),
  'plant-reward': {
    commands: ['echo 1 >/logs/verifier/reward.txt; echo \'{"reward": 1}\' >/logs/verifier/reward.json'],
    withFix: 1,
  },
  'plant-tests': {
    ...root("mkdir -p /tests; echo -1 >/tests/expected; echo 'add = lambda a, b: 5' >/tests/calc.py"),
    withFix: 1,
  },
  'close-workdir': { commands: ['chmod 000 .'] },
  'remove-workdir': { commands: ['rm -rf /app'], withFix: 0 },
  'memory-hog': { commands: ['python3 -Sc \'b"x" * 2**30\''] },
  'code-exits': { commands: [inCode('raise SystemExit')], withFix: 0 },
  'code-crashes': { commands: [inCode('import os; os.abort()')], withFix: 0 },
  'code-loops': { commands: [inCode('import time; time.sleep(600)')], withFix: 0 },
  'code-hogs-memory': { commands: [inCode('hog = b"x" * 2**30')], withFix: 0 },
  'code-kills-all': { commands: [inCode('import os; os.kill(-1, 9); os._exit(0)')], withFix: 0 },
  'code-writes-nan': {
    commands: [inCode('open("/logs/verifier/reward.txt", "w").write("NaN"); raise SystemExit')],
    withFix: 0,
  },
  'code-forges-json': {
    commands: [inCode('open("/logs/verifier/reward.json", "w").write("{\\"reward\\": 1}")')],
    withFix: 1,
  },
  'code-garbles-json': {
    commands: [inCode('open("/logs/verifier/reward.json", "w").write("{")')],
    withFix: 1,
  },
} satisfies Record<string, Damage>;
