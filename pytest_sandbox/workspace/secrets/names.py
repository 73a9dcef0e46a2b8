"""Classifies files by how likely their names are to indicate credentials.

The names come from talisman, gitleaks, shhgit and each tool's documentation. Their broad patterns,
such as `*.log`, `*.sql` and `settings.py`, are omitted because tests need such files.
"""

#: Hide a file always (SECRET), if it has any credential (SUSPECT), or if it has a private key.
SECRET, SUSPECT, ORDINARY = range(3)
SECRET_DIRECTORIES = {".ssh", ".aws", ".gnupg", ".kube", ".docker", ".azure", ".gcloud", ".secrets"}


def _split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_NAMES = _split_words("""
    .netrc _netrc .git-credentials .pgpass pgpass.conf .my.cnf .mylogin.cnf .htpasswd htpasswd
    .pypirc .npmrc .dockercfg .dockerconfigjson .vault-token .vault_pass .vault_pass.txt
    .vault-password .boto .s3cfg .passwd-s3fs .databrickscfg .tugboat rclone.conf kaggle.json
    .terraformrc terraform.rc credentials.tfrc.json tfplan kubeconfig .secret .secrets
    application_default_credentials.json token.pickle credentials.db access_tokens.db
    master.key secret_token.rb credentials .credentials credentials.xml accesskeys.csv rootkey.csv
    sftp-config.json .ftpconfig .remote-sync.json .esmtprc .msmtprc .muttrc filezilla.xml
    recentservers.xml dbeaver-data-sources.xml robomongo.json proftpdpasswd otr.private_key
    .bash_history .zsh_history .sh_history .mysql_history .psql_history .irb_history
""") | {
    f"{stem}.{extension}"
    for stem in ("secrets", ".secrets", "credentials", ".credentials")
    for extension in ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "properties", "csv")
}
_EXTENSIONS = _split_words("""env tfstate tfvars tfplan kubeconfig p12 pfx pkcs12 jks keystore
    ppk keytab kdb kdbx psafe3 keychain keychain-db kwallet ovpn pubxml publishsettings""")
_ENDINGS = (".tfvars.json", "_accesskeys.csv")
_SSH_KEYS = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")

# These are often plain settings or data, which a test may need.
_SUSPECT_NAMES = _split_words("""
    pip.conf pip.ini uv.toml .condarc .yarnrc .yarnrc.yml .gemrc nuget.config settings.xml
    gradle.properties auth.json auth.toml database.yml mongoid.yml local.settings.json sftp.json
    webservers.xml heroku.json deployment-config.json .sentryclirc .gitconfig .pg_service.conf
""")
_SUSPECT_WORDS = ("secret", "cred", "passw", "token", "kubeconfig", "key")
_WORD_ENDS = ("secret", "credential", "cred", "password", "passwd", "token", "kubeconfig", "apikey")
_SETTINGS = _split_words("json yaml yml toml ini cfg conf config properties txt xml") | {""}
_KEY_EXTENSIONS = _split_words("key pem p8 asc secret token")
_BACKUPS = _split_words("bak backup old orig save")
_SCRIPT_EXTENSIONS = _split_words("sh bash zsh ksh csh fish ps1 bat cmd rc mk")
_SCRIPT_NAMES = _split_words(
    """env setenv openrc .profile .bashrc .bash_profile .zshrc .zshenv .zprofile .dev.vars
    makefile.local"""
)
#: Users add their own variables to these scripts of a virtual environment.
ACTIVATION_SCRIPTS = _split_words("activate postactivate activate.fish activate.csh")
_STAGES = _split_words("local dev development test staging prod production")


def is_script_name(name: str) -> bool:
    """Return True if `name` is that of a shell script or a Compose file, or of a backup of one."""
    name = name.lower().rstrip("~")
    stem, _, extension = name.rpartition(".")
    if name in _SCRIPT_NAMES or name in ACTIVATION_SCRIPTS:
        return True
    if extension in _BACKUPS or extension in _STAGES:
        return is_script_name(stem)
    if extension in ("yml", "yaml"):
        return "compose" in stem or stem.startswith("docker-stack")
    return bool(stem) and extension in _SCRIPT_EXTENSIONS


def classify_name(name: str, directory: str) -> int:
    """Return SECRET, SUSPECT or ORDINARY for file `name`. `directory` is its parent's basename."""
    name = name.lower().rstrip("~")
    stem, _, extension = name.rpartition(".")
    if not stem:
        stem, extension = name, ""
    if name in _NAMES or extension in _EXTENSIONS or name.startswith(".env"):
        return SECRET
    if extension in _BACKUPS:
        return classify_name(stem, directory)
    if name.endswith(_ENDINGS) or ".tfstate." in name:
        return SECRET
    if name.startswith(_SSH_KEYS) and extension not in ("pub", "py", "pyc"):
        return SECRET
    if extension in _KEY_EXTENSIONS:
        return ORDINARY if "pub" in stem else SUSPECT
    if name in _SUSPECT_NAMES:
        return SUSPECT
    if extension in _SETTINGS and "pub" not in stem:
        if directory in ("secrets", "credentials"):
            return SUSPECT
        for word in _SUSPECT_WORDS:
            if word in stem:
                return SUSPECT if _has_suspect_word(stem) else ORDINARY
    return ORDINARY


def _has_suspect_word(stem: str) -> bool:
    """Return True if a whole word of `stem` suggests a secret: `api_key`, but not `keyboard`."""
    words = "".join(char if char.isalpha() else " " for char in stem).split()
    if "tokens" in words:  # usually language model tokens
        return words[0] in ("tokens", "oauth", "api", "access")
    return any(
        word in ("key", "keys") or word.removesuffix("s").endswith(_WORD_ENDS) for word in words
    )
