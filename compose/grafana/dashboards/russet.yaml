apiVersion: 1
providers:
  - name: russet
    type: file
    folder: russet
    folderUid: russet
    options:
      path: /boards
