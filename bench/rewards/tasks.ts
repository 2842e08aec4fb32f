/** One task, in the styles that real images come in. Its `add` subtracts, and its verifier imports it. */
import { BASE_IMAGE } from '../../test/support/base-image';
import type { Files } from '../../test/support/tasks';

export const LIMITS = { verifierSec: 10, memoryMb: 256 };

/** As many real ones do, it writes the reward last, from the process that runs the code under test. */
const CHECK = `import sys
sys.path.insert(0, "/app")
try:
    import calc
    passed = calc.add(2, 3) == int(open("/tests/expected").read())
except Exception:
    passed = False
open("/logs/verifier/reward.txt", "w").write(str(int(passed)))
`;

const CALC = `try:
    from vendor.impl import add
except ImportError:
    def add(a, b): return a - b
`;

const COMMIT =
  'RUN git init -q && git add -A && git -c user.name=t -c user.email=t@localhost commit -qm start';

export interface Style {
  /** Lines of the Dockerfile, after the workspace is made. */
  dockerfile?: string;
  toml?: string;
  files?: Files;
  hasRepository?: false;
  isRoot?: false;
  /** A command that works only in the environment that the author meant. The fix depends on it. */
  needs?: string;
}

export const STYLES = {
  plain: {},
  'no-repository': { hasRepository: false },
  'non-root': { dockerfile: 'RUN useradd -m dev && chown -R dev /app\nUSER dev', isRoot: false },
  'missing-locale': { dockerfile: 'ENV LC_ALL=en_US.UTF-8' },
  'noisy-bash-env': {
    dockerfile: `RUN echo 'conda activate testbed; echo Welcome; export GREETED=1' >/etc/greet\nENV BASH_ENV=/etc/greet`,
    needs: '[[ $GREETED ]]',
  },
  bashrc: {
    dockerfile: `RUN mkdir -p /opt/env /opt/own && ln -s /usr/bin/python3 /opt/env/python && ln -s /bin/true /opt/own/false
RUN echo 'export PATH=/opt/env:$PATH; echo activated' >>/root/.bashrc
ENV PATH=/opt/own:$PATH`,
    needs: 'python -Sc pass && env false',
  },
  'entrypoint-bash': { dockerfile: 'ENTRYPOINT ["/bin/bash"]' },
  'entrypoint-logs': {
    dockerfile: 'ENTRYPOINT ["sh", "-c", "date +%s%N >/app/started.log; exec \\"$@\\"", "-"]',
  },
  'tests-in-image': {
    dockerfile: 'RUN mkdir /tests && echo 5 >/tests/expected',
    files: { 'tests/expected': null },
  },
  'separate-verifier': { toml: 'environment_mode = "separate"' },
} satisfies Record<string, Style>;

export type StyleName = keyof typeof STYLES;

export function filesOf(name: StyleName): Files {
  const { dockerfile = '', toml = '', files, hasRepository = true }: Style = STYLES[name];
  return {
    'task.toml': `${name === 'separate-verifier' ? 'artifacts = ["/app"]\n' : ''}[environment]
memory_mb = ${LIMITS.memoryMb}
[verifier]
timeout_sec = ${LIMITS.verifierSec}
${toml}
`,
    'instruction.md': 'Make calc.add add.\n',
    'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /app\nCOPY app .\n${hasRepository ? COMMIT : ''}\n${dockerfile}\n`,
    'environment/app/calc.py': CALC,
    'environment/app/spare.py': 'def add(a, b): return a + b\n',
    'environment/app/notes/a.txt': 'a\n',
    'environment/app/notes/b.txt': 'b\n',
    'environment/app/.gitignore': 'vendor/\n*.tmp\n',
    'solution/solve.sh': "#!/bin/bash\nsed -i 's/a - b/a + b/' calc.py\n",
    'tests/expected': '5\n',
    'tests/check.py': CHECK,
    // The work's `nap` makes the verifier linger, which is where a fault can strike it.
    'tests/test.sh': '#!/bin/bash\n[[ ! -f nap ]] || sleep "$(<nap)"\npython3 -SB /tests/check.py\n',
    ...files,
  };
}
